"""A run's settings: their schema, their file, and the rules that they must follow."""
