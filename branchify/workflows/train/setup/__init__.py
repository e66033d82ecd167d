"""All that is decided before the first step. Nothing here writes a file, so bad input leaves no run."""
