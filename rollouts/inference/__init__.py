"""Inference engines behind one protocol, and their KV cache."""
