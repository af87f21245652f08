"""The kinds of `[[tasks]]` entry. Each has a struct, and `kinds.py` lists them."""
