"""Checks a model's quotes against their source."""

import re

LEAST_WORDS = 4


def located(quote: str, source: str) -> str | None:
    """Find a quote in the source, ignoring case, spacing and punctuation, which models change."""
    words = re.findall(r"\w+", quote)
    if len(words) < LEAST_WORDS:
        return None
    found = re.search(r"\b" + r"\W+".join(words) + r"\b\.?", source, re.IGNORECASE)
    return found[0] if found else None
