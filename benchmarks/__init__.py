"""One script a question. Run them from the repository root: python -m benchmarks.NAME."""
