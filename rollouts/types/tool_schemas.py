"""Checks a tool's schema that comes from outside: from an agent, a server or an environment."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from rollouts.base.row_limits import is_too_deep
from rollouts.types.messages import as_text


class _Schema(Struct):
    properties: dict[str, dict[str, Any] | bool] | None = None
    required: list[str] | None = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: _Schema | bool | None = None


def function_tool(function: Any) -> dict[str, Any]:
    """A tool for a chat template. A schema of `true` allows anything, and `false` nothing.

    Raises `ValueError` for one that a template could not render.
    """
    if is_too_deep(function):
        raise ValueError("it has tools that are nested too deeply")
    function = json.loads(as_text(json.dumps(function, ensure_ascii=False)))
    given = msgspec.convert(function, _Function).parameters
    if isinstance(given, bool):
        function = function | {"parameters": {"type": "object", "properties": {}}}
    elif given and given.properties:
        kept = {k: {} if v is True else v for k, v in given.properties.items() if v is not False}
        function = function | {"parameters": function["parameters"] | {"properties": kept}}
    return {"type": "function", "function": function}
