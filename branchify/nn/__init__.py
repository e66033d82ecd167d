"""What a user holds: the modules, their plan, the loss, and the record that describes a model."""
