"""`evaluate`: score a trained model on labelled images."""
