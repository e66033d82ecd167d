"""The modules that a user holds, their plan, and the loss."""
