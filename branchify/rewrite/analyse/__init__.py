"""Phase 2: choose the split, and learn which widths may change together."""
