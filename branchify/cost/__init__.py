"""Counting and comparing costs. Nothing here imports the rewrite, so it checks the solver independently."""
