"""Fit, on validation data, what a `Predictor` needs to keep its promises."""
