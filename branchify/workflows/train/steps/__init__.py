"""What happens between the first step and the last."""
