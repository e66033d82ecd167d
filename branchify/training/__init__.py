"""Training an ensemble: the loss for your own loop, and a whole loop for a folder of images."""
