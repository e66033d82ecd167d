"""Phase 1: record what the source does, as one graph for each mode."""
