"""From a model and its inputs to its answers, and the record that says what they mean."""
