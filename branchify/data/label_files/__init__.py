"""A CSV file, from its text to its columns' images and labels."""
