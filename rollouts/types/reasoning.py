"""Finds a thinking model's reasoning, which never counts as an answer or a tool call.

A chat template may open it, so whether a reply begins inside it is known from the context.
"""

import re

_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
}
OPENING = re.compile("|".join(map(re.escape, _TAGS)))
CLOSING = re.compile("|".join(map(re.escape, _TAGS.values())))


def ends_in_reasoning(context: str) -> bool:
    """Whether the text before a reply ends by opening a reasoning block."""
    return context.rstrip().endswith(tuple(_TAGS))


def split_reasoning(reply: str, is_thinking: bool = False) -> tuple[str, str]:
    """The reasoning without its tags, and what was said."""
    *thoughts, rest = CLOSING.split(reply)
    said = after_reasoning(reply, is_thinking)
    return OPENING.sub("", "".join(thoughts) + rest[len(said) :]).strip(), said


def after_reasoning(reply: str, is_thinking: bool = False) -> str:
    """Drops reasoning, even if it is cut off. With `is_thinking`, the reply began inside it."""
    *thoughts, said = CLOSING.split(reply)
    return "" if is_thinking and not thoughts else OPENING.split(said, maxsplit=1)[0]
