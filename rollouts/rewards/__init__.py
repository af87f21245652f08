"""Grades a finished attempt at a problem: built-in rewards, and users' verl and TRL functions."""
