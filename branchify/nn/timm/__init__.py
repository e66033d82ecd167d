"""What lets code that was written for timm's models take an ensemble."""
