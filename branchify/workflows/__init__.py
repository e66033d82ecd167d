"""The work behind each command: from paths and names to results and files."""
