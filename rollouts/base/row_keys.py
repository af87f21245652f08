"""Finds a row's keys however they are spelled: "Ground Truth" is `ground_truth`."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.I)


@lru_cache(maxsize=1024)
def plain_key(key: str) -> str:
    return re.sub(r"[\s_-]+", "", key).lower()


def lookup(row: Mapping[str, Any], key: str) -> Any:
    """Returns the row's value for `key`, or None. A dot in the key selects a nested value."""
    found = [value for name, value in row.items() if plain_key(name) == plain_key(key)]
    found = [value for value in found if value is not None]
    if any(value != found[0] for value in found[1:]):
        raise ValueError(f"has several keys that spell {key}, with different values. Keep one")
    if found or "." not in key:
        return found[0] if found else None
    outer, _, inner = key.partition(".")
    within = lookup(row, outer)
    within = unpacked(within) if isinstance(within, str) else within
    return lookup(within, inner) if isinstance(within, dict) else None


def unpacked(text: str) -> Any:
    """Parses a JSON or Python list or object. Any other text is returned unchanged."""
    for read in (json.loads, ast.literal_eval) if text.startswith(("[", "{")) else ():
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return json.loads(json.dumps(read(text)))
    return text
