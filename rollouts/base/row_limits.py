"""How large a file and its rows may be."""

from pathlib import Path
from typing import Any

from rollouts.base.errors import InputError

MAX_FILE_BYTES = 2**31
MAX_ROW_CHARS = 2**26
MAX_DEPTH = 100


def too_large(path: Path) -> InputError:
    limit = f"{MAX_FILE_BYTES / 2**30:g} GiB"
    return InputError(f"{path}: holds over {limit}, unpacked. Split it into several files.")


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: is nested too deeply. The limit is {MAX_DEPTH} levels.")


def check_row(place: str, value: Any, text: str) -> None:
    if len(text) > MAX_ROW_CHARS:
        raise InputError(f"{place}: is too long. The limit is {MAX_ROW_CHARS:,} characters.")
    if not isinstance(value, dict):
        raise InputError(f"{place}: is a JSON {type(value).__name__}. A row must be an object.")
    if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
        raise too_deep(place)


def is_too_deep(value: Any) -> bool:
    """Whether `value` nests deeper than `MAX_DEPTH`, up to which recursive code is safe."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        inner = (e for each in level for e in (each.values() if isinstance(each, dict) else each))
        if not (level := [each for each in inner if isinstance(each, dict | list)]):
            return False
    return True
