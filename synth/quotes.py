"""Checks what a model says that it has quoted."""

import re

LEAST_WORDS = 4


def located(quote: str, source: str) -> str | None:
    """As the source has it. Models change case, spaces and punctuation, but may change no word."""
    words = re.findall(r"\w+", quote)
    if len(words) < LEAST_WORDS:
        return None
    found = re.search(r"\b" + r"\W+".join(words) + r"\b\.?", source, re.IGNORECASE)
    return found[0] if found else None
