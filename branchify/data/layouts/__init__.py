"""The ways in which labelled images may be laid out."""
