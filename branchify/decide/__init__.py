"""Fit the thresholds by which a model abstains or exits early."""
