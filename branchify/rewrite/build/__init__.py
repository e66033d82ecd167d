"""The last phase, and the only one that makes weights: from a plan to an `Ensemble`."""
