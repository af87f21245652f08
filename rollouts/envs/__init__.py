"""Environments: users' classes, gyms, synthesized tasks and assignments."""
