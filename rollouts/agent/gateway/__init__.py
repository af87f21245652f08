"""Trains an outside agent unchanged, through an OpenAI-compatible endpoint."""
