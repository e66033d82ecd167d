"""Masks of brain tissue from a plain U-Net, a branched one and a deep ensemble."""
