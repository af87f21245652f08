"""What every sandbox does. Its files are under one folder, the workspace, where commands start."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import PurePosixPath
from typing import Literal, Protocol

from msgspec import Struct

Limit = Literal["time", "memory", "disk", "output"]
MAX_PATH_BYTES = 1024
MAX_COMMAND_BYTES = 100_000


class SandboxError(Exception):
    """The sandbox failed, by no fault of what ran in it."""


class PathError(ValueError):
    """A file cannot be copied in or out. The message is for whoever named it."""


class CommandResult(Struct, frozen=True):
    exit_code: int
    output: str
    """Standard output and standard error, as they came."""
    limit: Limit | None = None
    """The one at which it was ended."""

    @property
    def has_failed(self) -> bool:
        return bool(self.exit_code or self.limit)


class Snapshot(Struct, frozen=True):
    data: bytes
    is_whole: bool
    """Otherwise it holds the changes since the one before it."""


class Sandbox(Protocol):
    async def run(self, command: str, stdin: bytes = b"") -> CommandResult:
        """In bash."""

    async def write(self, files: Mapping[str, bytes]) -> None: ...

    async def read(self, path: str) -> bytes:
        """Raises `PathError` unless it is a plain file, within the limit on output."""

    async def pause(self) -> None:
        """It then holds no CPU and no memory, and only `resume` and `destroy` may be called."""

    async def resume(self) -> None: ...

    async def snapshot(self) -> Snapshot:
        """Asking for one says that the one before it is stored."""

    async def fork(self) -> "Sandbox":
        """Neither sees what the other does from here on."""

    async def destroy(self, keep_snapshots: bool = False) -> None: ...


class Sandboxes(Protocol):
    async def create(self, owner: str, snapshots: Sequence[bytes] = ()) -> Sandbox:
        """From a whole snapshot and those after it, taken on any node.

        What a dead process had made for the same owner is destroyed.
        """

    async def close(self) -> None: ...


@asynccontextmanager
async def discarding(sandbox: Sandbox) -> AsyncIterator[Sandbox]:
    """Destroys it after the block. If that fails, what the block has found still stands."""
    try:
        yield sandbox
    finally:
        with suppress(SandboxError):
            await sandbox.destroy()


def path_parts(path: str) -> tuple[str, ...]:
    """Of a path within the workspace."""
    parts = PurePosixPath(path.removeprefix("/workspace/")).parts
    if not parts or parts[0].startswith("/") or ".." in parts or "\0" in path:
        raise PathError(f"{path!r:.100} is not a file's path within the workspace")
    if len(path.encode(errors="replace")) > MAX_PATH_BYTES:
        raise PathError(f"a path may have {MAX_PATH_BYTES:,} bytes")
    return parts


def refusal(command: str) -> CommandResult | None:
    """For one that no shell could be given."""
    if "\0" in command or len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
        return CommandResult(2, f"A command may have {MAX_COMMAND_BYTES:,} bytes, and no NUL.")
    return None
