"""`branchify stack`: from checkpoint files and a folder of images to one saved model."""
