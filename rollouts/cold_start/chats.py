"""Reads a file of chats. A row that cannot be learned as written is an error, never skipped."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollouts.cold_start.demonstrations import Demonstration
from rollouts.envs.protocol import Exchange
from rollouts.errors import InputError
from rollouts.text_file import json_lines, read_text

_SHAPES = 'Give each row "messages", "conversations", or "prompt" and "completion"'
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "tool", "observation"), "user"),
    **dict.fromkeys(("assistant", "gpt"), "assistant"),
}
_UNSUPPORTED = ("tool_calls", "function_call", "reasoning_content")


def read_chats(path: Path) -> list[Demonstration]:
    chats = []
    for place, row in _rows(path):
        try:
            chats.append(_demonstration(place, row))
        except ValueError as error:
            raise InputError(f"{place}: {error}.") from error
    if not chats:
        raise InputError(f"{path}: holds no chats. {_SHAPES}.")
    return chats


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() == ".parquet":
        try:
            rows = pq.read_table(path).to_pylist()
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{path}: cannot be read as Parquet ({error}).") from error
    elif (text := read_text(path)).lstrip().startswith("["):
        rows = _decoded(text, str(path))
    else:
        for number, line in json_lines(path).items():
            yield f"{path}, line {number}", _decoded(line, f"{path}, line {number}")
        return
    yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _decoded(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        advice = "Write one JSON object on each line, or one JSON array"
        raise InputError(f"{place}: is not valid JSON ({error}). {advice}.") from error


def _demonstration(place: str, row: Any) -> Demonstration:
    """Messages in a row from one side are joined. What follows the last reply teaches nothing."""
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

    if not isinstance(row, dict):
        raise ValueError(f"is not an object. {_SHAPES}")
    if row.get("tools"):
        raise ValueError("has tools, which the model would not see. Describe them in a message")
    system = listed(row["system"], "system") if row.get("system") else []
    for key in ("messages", "conversations"):
        if isinstance(row.get(key), list):
            return [*system, *row[key]]
    if row.get("prompt") is None or row.get("completion") is None:
        raise ValueError(f"has the keys {', '.join(row) or 'none'}. {_SHAPES}")
    return system + listed(row["prompt"], "user") + listed(row["completion"], "assistant")


def _role_and_text(message: Any) -> tuple[str, str]:
    if not isinstance(message, dict):
        raise ValueError('has a message that is not an object with "role" and "content"')
    role, content = (
        message.get("role", message.get("from")),
        message.get("content", message.get("value")),
    )
    if str(role).lower() not in _ROLES:
        raise ValueError(f"has the role {role!r}. Use system, user, assistant or tool")
    for key in filter(message.get, _UNSUPPORTED):
        raise ValueError(f"has {key}. Put it in the content, as the model should write it")
    if message.get("weight") == 0:
        raise ValueError("has a message of weight 0, but every reply is learned. Remove the row")
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in parts]
    if not all(isinstance(each, str) for each in texts):
        raise ValueError("has a message whose content is not text")
    text = "".join(texts)
    text.encode()  # a lone surrogate raises ValueError here, and not in the tokenizer
    return _ROLES[str(role).lower()], text
