"""From one image file to the bytes that a model is given."""
