"""Accuracy against measured time: the same networks are trained, scored and timed."""
