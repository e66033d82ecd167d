"""Saved files: their format, their migrations, and what they may hold."""
