"""The sandbox interface. A sandbox's files are in its workspace, where commands start."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import PurePosixPath
from typing import Literal, Protocol

from msgspec import Struct

from rollouts.types.problems import Image

Limit = Literal["time", "memory", "disk", "output"]
MAX_PATH_BYTES = 1024
MAX_COMMAND_BYTES = 100_000


class SandboxError(Exception):
    """The sandbox itself failed, through no fault of the command that ran in it."""


class PathError(ValueError):
    """A file cannot be copied in or out. The message is meant for whoever gave the path."""


class CommandResult(Struct, frozen=True):
    exit_code: int
    output: str
    """Standard output and standard error, interleaved."""
    limit: Limit | None = None
    """The limit that ended the command, if any."""

    @property
    def has_failed(self) -> bool:
        return bool(self.exit_code or self.limit)


class Snapshot(Struct, frozen=True):
    data: bytes
    is_whole: bool
    """If false, `data` holds only the changes since the previous snapshot."""


class Sandbox(Protocol):
    async def run(
        self, command: str, stdin: bytes = b"", timeout_s: float | None = None
    ) -> CommandResult:
        """Run a command in bash, by default for up to `sandbox.timeout_s`."""

    async def write(self, files: Mapping[str, bytes]) -> None: ...

    async def read(self, path: str) -> bytes:
        """Raises `PathError` unless the path is a regular file within the output size limit."""

    async def pause(self) -> None:
        """Free the sandbox's CPU and memory. Only `resume` or `destroy` may be called next."""

    async def resume(self) -> None: ...

    async def snapshot(self) -> Snapshot:
        """Take a snapshot. The caller must have stored the previous one, which may be deleted."""

    async def fork(self) -> "Sandbox":
        """Make an independent copy of the sandbox."""

    async def destroy(self, keep_snapshots: bool = False) -> None: ...


class Sandboxes(Protocol):
    async def create(
        self, owner: str, snapshots: Sequence[bytes] = (), image: Image | None = None
    ) -> Sandbox:
        """Create a sandbox, restoring a whole snapshot and the later ones, taken on any node.

        Any sandbox that a dead process left for the same owner is destroyed.
        """

    async def close(self) -> None: ...


@asynccontextmanager
async def discarding(sandbox: Sandbox) -> AsyncIterator[Sandbox]:
    """Destroy the sandbox after the block. A failure to do so does not lose the block's result."""
    try:
        yield sandbox
    finally:
        with suppress(SandboxError):
            await sandbox.destroy()


def path_parts(path: str) -> tuple[str, ...]:
    """Split a path into its parts. Raises `PathError` unless it is within the workspace."""
    parts = PurePosixPath(path.removeprefix("/workspace/")).parts
    if not parts or parts[0].startswith("/") or ".." in parts or "\0" in path:
        raise PathError(f"{path!r:.100} is not a file's path within the workspace")
    if len(path.encode(errors="replace")) > MAX_PATH_BYTES:
        raise PathError(f"a path may have {MAX_PATH_BYTES:,} bytes")
    return parts


def within(workdir: str, path: str) -> str:
    """Lets a file be named by its whole path, wherever the workspace is."""
    return path.removeprefix(f"{workdir}/")


def refusal(command: str) -> CommandResult | None:
    """An error result if the command is too long for a shell or contains NUL, or else None."""
    if "\0" in command or len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
        return CommandResult(2, f"A command may have {MAX_COMMAND_BYTES:,} bytes, and no NUL.")
    return None
