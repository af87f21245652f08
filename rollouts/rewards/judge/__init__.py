"""Rewards for what cannot be verified: a model compares the members of a group."""
