"""The compiler behind `transform`: trace, analyse channels, split, solve, build."""
