"""Run a trained model on new images, and write down what it says."""
