"""A polite crawler, and what it reads from a page."""
