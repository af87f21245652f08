"""Calls a user's tool function in its host process, or describes a tool that is a class."""

import json
import socket
from collections.abc import Callable
from typing import Any

from rollouts.agent.tools.classes import tool_class
from rollouts.agent.tools.verl import VerlTools
from rollouts.base.tool_arguments import converted, error_result, schema_of
from rollouts.sandbox.hosts.function_host import serve_function
from rollouts.sandbox.hosts.wire import HostResult, frame
from rollouts.types.messages import as_result
from rollouts.types.tasks import EnvError


class _Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.facts = {"schemas": [schema_of(function)], "kind": "function"}

    def begin(self, call: int, payload: str) -> Any:
        return self._function(**converted(self._function, json.loads(payload)))

    def returned(self, call: int, value: Any) -> HostResult:
        return HostResult(call, value=as_result(value))

    def raised(self, call: int, error: BaseException) -> HostResult:
        return HostResult(call, value=as_result(error_result(error)))


def serve_tool(channel: socket.socket, name: str) -> None:
    if not (kind := tool_class(name)):
        serve_function(channel, name, _Tool)
        return
    try:
        facts = {
            "schemas": kind.schemas(),
            "kind": "verl" if issubclass(kind, VerlTools) else "class",
        }
        channel.sendall(frame(HostResult(0, value=json.dumps(facts))))
    except (TypeError, NameError, ValueError) as error:
        raise EnvError(f"its tools have no schema: {error}") from error
    channel.recv(1)  # until it is killed
