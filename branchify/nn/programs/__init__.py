"""A forward as plain data, and the module that runs it."""
