"""The ways in which folders alone can hold labelled images."""
