"""Scores, calibration and prediction."""
