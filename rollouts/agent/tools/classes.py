"""Tools that are classes, in their host process. Each episode's are hosted as one environment.

So their state survives as an environment's does.
"""

import inspect
import socket
from pathlib import Path
from typing import Any

from rollouts.agent.tools.verl import VerlTools, is_verl_tool, load_verl_tools
from rollouts.base.tool_arguments import schema_of
from rollouts.config.values import is_verl_file
from rollouts.envs.user import host
from rollouts.envs.user.environment import HostKind
from rollouts.sandbox.hosts.function_host import load_hosted
from rollouts.types.tasks import EnvError

_HOOKS = ("snapshot", "restore", "close")


class _OwnTools:
    kind: Any

    def __init__(self, row: dict[str, Any]) -> None:
        self._tools = self.kind(row) if inspect.signature(self.kind).parameters else self.kind()
        for name in (each for each in _HOOKS if hasattr(self._tools, each)):
            setattr(self, name, getattr(self._tools, name))

    @classmethod
    def schemas(cls) -> list[Any]:
        return [schema_of(getattr(cls.kind, name)) for name in _methods(cls.kind)]

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        return "", {"tools": [getattr(self._tools, name) for name in _methods(self.kind)]}


def tool_class(code: str) -> Any:
    """The environment class for an entry of `harnesses.tools`, or None if that is a function."""
    kind = None if is_verl_file(code) else load_hosted(code)
    if kind is None or is_verl_tool(kind):
        return type("Tools", (VerlTools,), {"tools": load_verl_tools(kind or Path(code))})
    if not isinstance(kind, type):
        return None
    if not _methods(kind):
        raise EnvError(f"{kind.__name__} has no public method to offer as a tool")
    if hasattr(kind, "snapshot") != hasattr(kind, "restore"):
        raise EnvError(f"{kind.__name__} must have both snapshot and restore, or neither")
    return type("Tools", (_OwnTools,), {"kind": kind})


def _methods(kind: type) -> list[str]:
    """Its public methods, in the order in which they are written."""
    names = dict.fromkeys(name for each in reversed(kind.__mro__) for name in vars(each))
    public = (each for each in names if not each.startswith("_") and each not in _HOOKS)
    return [each for each in public if inspect.isfunction(getattr(kind, each))]


def serve_shared(channel: socket.socket, code: str) -> None:
    host.serve_shared(channel, code, tool_class)


def serve_alone(channel: socket.socket, code: str) -> None:
    host.serve_alone(channel, code, tool_class)


TOOL_HOSTS = HostKind("tool", serve_shared, serve_alone)
