"""Models by name, and the paper's networks."""
