"""`train`: `run.py` takes a run from its options to its files."""
