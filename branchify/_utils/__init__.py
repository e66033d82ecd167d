"""Plumbing: argument checks, atomic writes, looking into modules, timing."""
