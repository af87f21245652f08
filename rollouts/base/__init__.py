"""Plumbing that knows nothing of RL: errors, seeds, files, child processes and users' code."""
