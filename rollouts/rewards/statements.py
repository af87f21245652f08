"""Finds the last answer that a reply states, so that a list of guesses earns nothing.

A statement is a box, <answer> tags, "#### ...", "Answer: ..." or "the answer is ...". It takes
linear time.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_CHARS = 2000
_LABEL = re.compile(
    r"\banswers?\b[*_} ]{0,4}[:\uff1a]"
    r"|^[#* ]{2,9}(?:final )?answer[*_ ]{0,4}$"
    r"|(?<!this )(?<!that )(?<!your )\banswer\b[*_ ]{0,3}(?:is|should be|must be)\b:?"
    r"(?![*_ ]{0,4}(?:not|n't|correct|right|wrong|valid|consistent|reasonable|unique|in|indeed"
    r"|given|based|verified|confirmed|rounded|simplified|already|shown|exact)\b)",
    re.IGNORECASE | re.MULTILINE,
)
_HASHES = re.compile(r"(?<!#)#### ?(?=[^\n#])")
_VALUE = re.compile(
    r"(?:[*_}]{1,4}(?=\s))?\s*(\\\[.*?\\\]|\$\$.*?\$\$|[^\n]*?(?=</answer>|\n|\Z))", re.DOTALL
)
_SENTENCE_END = re.compile(r"\.[*_]{0,3} +[A-Z]|[,;]? +(?:because|since|which|as shown)\b")
_HEADING = re.compile(r"[*_ ]*(?:\d+[.):] +[*_]*)?[^\W\d_]{3}")


class Statement(NamedTuple):
    start: int
    text: str
    is_closed: bool
    """Whether the statement is complete, so that a cut reply cannot have lost part of it."""


def last_statement(said: str) -> Statement | None:
    return max(_last_of_each_kind(said), default=None)


def _last_of_each_kind(said: str) -> Iterator[Statement]:
    if box := last_box(said):
        yield box
    if (start := said.rfind("<answer>")) >= 0:
        text, closing, _ = said[start:].removeprefix("<answer>").partition("</answer>")
        yield Statement(start, text.strip(), bool(closing))
    for label in [*_LABEL.finditer(said)][-1:]:
        if (found := _rest_of_line(said, label)).text or found.start < len(said) - MAX_CHARS:
            yield found
    for hashes in [*_HASHES.finditer(said)][-1:]:
        is_last_line = "\n" not in said[hashes.end() :].rstrip()
        if is_last_line or not _HEADING.match(said, hashes.end()):
            yield _rest_of_line(said, hashes)


def _rest_of_line(said: str, label: re.Match[str]) -> Statement:
    """Returns the answer after a label: the rest of its line, or else the next line."""
    rest = said[label.end() : label.end() + MAX_CHARS]
    value = _VALUE.match(rest)
    assert value
    text, *more = _SENTENCE_END.split(value[1], maxsplit=1)
    return Statement(label.start(), text.strip(), bool(more) or value.end() < len(rest))


def last_box(text: str) -> Statement | None:
    start = max(text.rfind("\\boxed"), text.rfind("\\fbox"))
    if start < 0 or not (opened := re.compile(r"\\\w+\s*(\{)?").match(text, start)):
        return None
    if not opened[1]:  # as in "\boxed 2$"
        word, *more = re.split(r"[$\s]", text[opened.end() :], maxsplit=1)
        return Statement(start, word, bool(more))
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, opened.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return Statement(start, text[opened.end() : brace.start()].strip(), True)
    return Statement(start, "", False)
