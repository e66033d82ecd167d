"""Getting a model out of this process: saving and loading."""
