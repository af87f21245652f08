"""A thinking model's reasoning, which is never an answer or a call.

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
    """Of the text before a reply."""
    return context.rstrip().endswith(tuple(_TAGS))


def after_reasoning(reply: str, is_thinking: bool = False) -> str:
    """With `is_thinking`, it began inside reasoning. Reasoning that was cut off leaves nothing."""
    *thoughts, said = CLOSING.split(reply)
    return "" if is_thinking and not thoughts else OPENING.split(said, maxsplit=1)[0]
