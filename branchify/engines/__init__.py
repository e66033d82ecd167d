"""`optimize` and `export`: a model captured as a graph, handed to an engine or a file, and checked."""
