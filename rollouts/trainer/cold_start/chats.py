"""Reads a file of chats. A row that cannot be learned as written is an error, never skipped."""

from itertools import groupby
from pathlib import Path
from typing import Any

from rollouts.base.errors import InputError
from rollouts.tasks.files.reader import read_rows
from rollouts.trainer.cold_start.demonstrations import Demonstration
from rollouts.types.messages import read_messages
from rollouts.types.tasks import Exchange

_SHAPES = 'Give each row "messages", "conversations", or "prompt" and "completion"'
_UNSUPPORTED = ("tool_calls", "function_call", "reasoning_content")


def read_chats(path: Path) -> list[Demonstration]:
    chats = []
    for row in read_rows(path, ("messages", "conversations", "prompt")):
        try:
            chats.append(_demonstration(row.place, row.value))
        except ValueError as error:
            raise InputError(f"{row.place}: {error}.") from error
    if not chats:
        raise InputError(f"{path}: holds no chats. {_SHAPES}.")
    return chats


def _demonstration(place: str, row: Any) -> Demonstration:
    """Joins consecutive messages of one role, and drops what follows the last reply."""
    by_role = groupby(map(_role_and_text, _messages(row)), key=lambda message: message[0])
    turns = [(role, "\n\n".join(text for _, text in alike)) for role, alike in by_role]
    system = turns.pop(0)[1] if turns and turns[0][0] == "system" else None
    roles, texts = [role for role, _ in turns], [text for _, text in turns]
    if "system" in roles:
        raise ValueError("has a system message that is not its first. Move it there")
    if roles[:2] != ["user", "assistant"]:
        raise ValueError("must begin with a user's message, and an assistant's reply to it")
    return Demonstration(place, list(map(Exchange, texts[::2], texts[1::2])), system)


def _messages(row: Any) -> list[Any]:
    def listed(value: Any, role: str) -> list[Any]:
        return value if isinstance(value, list) else [{"role": role, "content": value}]

    if row.get("tools"):
        raise ValueError("has tools, which the model would not see. Describe them in a message")
    system = listed(row["system"], "system") if row.get("system") else []
    for key in ("messages", "conversations"):
        if isinstance(row.get(key), list):
            return [*system, *row[key]]
    if row.get("prompt") is None or row.get("completion") is None:
        raise ValueError(f"has the keys {', '.join(row) or 'none'}. {_SHAPES}")
    return system + listed(row["prompt"], "user") + listed(row["completion"], "assistant")


def _role_and_text(value: Any) -> tuple[str, str]:
    for key in filter(value.get, _UNSUPPORTED) if isinstance(value, dict) else ():
        raise ValueError(f"has {key}. Put it in the content, as the model should write it")
    [message] = read_messages([value])
    if value.get("weight") == 0:
        raise ValueError("has a message of weight 0, but every reply is learned. Remove the row")
    return "user" if message.role == "tool" else message.role, message.content
