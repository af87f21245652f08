"""The interface of an assignment, and the resources that it is given."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.workspace import Workspace

Tool = Callable[..., Awaitable[str]]
"""A bound method. The model reads its name, its type hints and its docstring."""


class ToolError(Exception):
    """The model called a tool wrongly, and nothing changed. The message is the tool's result."""


class AssignmentBundle(Struct, frozen=True, kw_only=True):
    """An assignment's bundle. The agent sees `files`, and other fields only through tools."""

    files: dict[str, str] = {}


class AssignmentResources(NamedTuple):
    workspace: Workspace
    grading: GradingSandboxes


class Assignment(Protocol):
    def tools(self) -> Sequence[Tool]: ...

    def snapshot(self) -> bytes | None:
        """The state kept outside the workspace, or None if unchanged since the last snapshot."""

    def restore(self, snapshot: bytes) -> None: ...

    async def grade(self) -> float:
        """The reward, from 0 to 1. Raises `SandboxError` for failures not due to the agent."""
