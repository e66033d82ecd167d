"""`optimize`: a model rewritten for inference."""
