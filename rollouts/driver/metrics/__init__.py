"""A run's figures, for the tools that users watch them with."""
