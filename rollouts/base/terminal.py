"""Formats figures and untrusted text for a terminal."""

import json
from collections.abc import Mapping

import msgspec

QUOTED_CHARACTERS = 60


LABEL_WIDTH = 13


def printable(text: str) -> str:
    """Escapes control characters, so that a model or a tool cannot drive the terminal."""
    return "".join(
        each if each.isprintable() or each == "\n" else each.encode("unicode_escape").decode()
        for each in text
    )


def json_text(value: object) -> str:
    """Encodes `value` as ASCII JSON, which is valid under any encoding of standard output."""
    return json.dumps(json.loads(msgspec.json.encode(value)), separators=(",", ":"))


def quoted(text: str) -> str:
    """Quotes the start of `text` on one line."""
    return repr(text[:QUOTED_CHARACTERS]) + "..." * (len(text) > QUOTED_CHARACTERS)


def labelled(lines: Mapping[str, str]) -> str:
    indent = "\n" + " " * LABEL_WIDTH
    return "\n".join(
        f"{name:<{LABEL_WIDTH}}{printable(text)}".replace("\n", indent)
        for name, text in lines.items()
    )


def duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{whole:02d}" if hours else f"{minutes}:{whole:02d}"
