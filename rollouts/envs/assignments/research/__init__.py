"""Autonomous research: a budget of submissions, a public verifier, and a hidden one."""
