"""A chat's messages, and how they are read from the JSON that task files and agents have."""

import json
from typing import Any

from msgspec import Struct

from rollouts.base.row_keys import lookup
from rollouts.base.row_limits import is_too_deep

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
    **dict.fromkeys(("assistant", "gpt"), "assistant"),
}


class Call(Struct, frozen=True):
    name: str
    arguments: str
    """A JSON object."""

    @classmethod
    def of(cls, name: str, arguments: object) -> "Call":
        if is_too_deep(arguments):
            raise ValueError("its arguments are nested too deeply")
        return cls(as_text(name), as_text(json.dumps(arguments, ensure_ascii=False)))


class Message(Struct, frozen=True, omit_defaults=True):
    """A chat message. Tool messages follow an assistant's message in the order of its calls."""

    role: str
    content: str
    calls: tuple[Call, ...] = ()
    reasoning: str = ""
    """What an agent sent back of the model's reasoning, apart from `content`."""

    def as_dict(self) -> dict[str, Any]:
        """Returns the message in the shape that chat templates and TRL use."""
        functions = ({"name": e.name, "arguments": json.loads(e.arguments)} for e in self.calls)
        calls = [{"type": "function", "function": each} for each in functions]
        optional = {"tool_calls": calls, "reasoning_content": self.reasoning}
        return {"role": self.role, "content": self.content} | {
            key: each for key, each in optional.items() if each
        }


def as_text(text: str) -> str:
    """Replaces lone surrogates, which JSON can hold but UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


def as_result(value: object) -> str:
    """What a tool returned, as the model reads it."""
    is_text = isinstance(value, str)
    return as_text(str(value) if is_text else json.dumps(value, ensure_ascii=False, default=str))


def shortened(result: str, limit: int) -> str:
    if len(result) <= limit:
        return result
    gap = f"\n({len(result) - limit:,} characters are left out.)\n"
    return result[: limit // 2] + gap + result[limit // 2 - limit :]


def read_messages(values: list[Any]) -> tuple[Message, ...]:
    """Parses chat messages. A `ValueError`'s text is worded to follow the name of their row."""
    keyed: list[tuple[tuple[int, int], Message]] = []
    asked_at, ids = 0, []
    for place, value in enumerate(values):
        message = _message(value)
        if message.role != "tool":
            asked_at, ids = place, [each.get("id") for each in value.get("tool_calls") or ()]
            keyed.append(((place, -1), message))
        else:
            answered = value.get("tool_call_id")
            keyed.append(
                ((asked_at, ids.index(answered) if answered in ids else len(ids)), message)
            )
    return tuple(message for _, message in sorted(keyed, key=lambda each: each[0]))


def _message(value: Any) -> Message:
    if not isinstance(value, dict):
        raise ValueError('has a message that is not an object with "role" and "content"')
    role, content = lookup(value, "role") or lookup(value, "from"), lookup(value, "content")
    if str(role).lower() not in ROLES:
        raise ValueError(f"has the role {role!r:.40}. Use system, user, assistant or tool")
    if not isinstance(calls := value.get("tool_calls") or [], list):
        raise ValueError("has tool_calls that are not a list")
    if content is None:
        content = value.get("value", "" if str(role).lower() == "assistant" else None)
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in parts]
    if not all(isinstance(each, str) for each in texts):
        raise ValueError("has a message whose content is not text")
    if as_text(text := "".join(texts)) != text:
        raise ValueError("has a message with a lone surrogate, which is half of a character")
    return Message(ROLES[str(role).lower()], text, tuple(map(_call, calls)))


def _call(value: Any) -> Call:
    try:
        function = value.get("function", value)
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return Call.of(function["name"], dict(arguments))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise ValueError("has a tool call without a name and an object of arguments") from None
