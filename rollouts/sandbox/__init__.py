"""Confinement for code that cannot be trusted."""
