"""What every assignment does, and what it is given to do it with."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.workspace import Workspace

Tool = Callable[..., Awaitable[str]]
"""A bound method. The model reads its name, its type hints and its docstring."""


class ToolError(Exception):
    """The call was the model's mistake, and has changed nothing. The message is its result."""


class Brief(Struct, frozen=True, kw_only=True):
    """An assignment's bundle. The agent sees `files`, and of the rest only what a tool tells."""

    files: dict[str, str] = {}


class AssignmentResources(NamedTuple):
    workspace: Workspace
    grading: GradingSandboxes


class Assignment(Protocol):
    def tools(self) -> Sequence[Tool]: ...

    def snapshot(self) -> bytes | None:
        """Its state beside the workspace. None if that is as the last snapshot has it."""

    def restore(self, snapshot: bytes) -> None: ...

    async def grade(self) -> float:
        """From 0 to 1. Raises `SandboxError` where the fault is not the agent's."""
