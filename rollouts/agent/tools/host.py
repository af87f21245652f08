"""Calls a user's tool in its host process."""

import json
import socket
from collections.abc import Callable
from typing import Any

from rollouts.agent.tools.arguments import ArgumentError, converted, schema_of
from rollouts.sandbox.hosts.function_host import serve_function
from rollouts.sandbox.hosts.wire import HostResult
from rollouts.types.messages import as_text


class _Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.facts = {"schema": schema_of(function)}

    def begin(self, call: int, payload: str) -> Any:
        return self._function(**converted(self._function, json.loads(payload)))

    def returned(self, call: int, value: Any) -> HostResult:
        text = (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        )
        return HostResult(call, value=as_text(text))

    def raised(self, call: int, error: BaseException) -> HostResult:
        """Returns the exception to the model, as its arguments are the usual cause."""
        kind = "" if isinstance(error, ArgumentError) else f"{type(error).__name__}: "
        return HostResult(call, value=as_text(f"Error: {kind}{error}"))


def serve_tool(channel: socket.socket, name: str) -> None:
    serve_function(channel, name, _Tool)
