"""An evaluation for people to read: tables for the terminal, and one HTML page."""
