"""A CSV file of labels, from its text to labelled splits."""
