"""An episode's sandbox. It is made when it is first needed, and is paused between turns."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from rollouts.sandbox.protocol import (
    PathError,
    Sandbox,
    SandboxError,
    Sandboxes,
    Snapshot,
    discarding,
)
from rollouts.types.problems import Image


class Workspace:
    def __init__(
        self,
        sandboxes: Callable[[], Sandboxes],
        owner: str,
        files: Mapping[str, bytes],
        snapshots: Sequence[bytes] = (),
        image: Image | None = None,
        executable: Sequence[str] = (),
    ) -> None:
        self._image, self._executable = image, executable
        self._sandboxes, self._owner = sandboxes, owner
        self._files, self._snapshots = files, snapshots
        self.fault: str | None = None
        """Why an outside agent's files could not be copied in."""
        self._sandbox: Sandbox | None = None
        self._is_awake = False

    async def sandbox(self) -> Sandbox:
        if self._sandbox is None:
            self._sandbox = await self._sandboxes().create(
                self._owner, self._snapshots, self._image
            )
            try:
                await self._sandbox.write({} if self._snapshots else self._files)
            except PathError as error:
                raise SandboxError(f"the task's files cannot be written: {error}") from error
            if self._executable and not self._snapshots:
                listed = "".join(f"{each}\0" for each in self._executable).encode()
                await self._sandbox.run(
                    'while IFS= read -rd "" p; do chmod +x -- "$p"; done', listed
                )
            self._snapshots = ()
        elif not self._is_awake:
            await self._sandbox.resume()
        self._is_awake = True
        return self._sandbox

    async def text(self, path: str, max_bytes: int) -> str:
        """Read a text file. Raises `PathError` if it is missing or larger than `max_bytes`."""
        if len(data := await (await self.sandbox()).read(path)) > max_bytes:
            raise PathError(f"{path} may have {max_bytes:,} bytes")
        return data.decode(errors="replace")

    async def rest(self) -> Snapshot | None:
        """Snapshot and pause the sandbox. Returns None if it is unused since the last call."""
        if not (self._sandbox and self._is_awake):
            return None
        snapshot = await self._sandbox.snapshot()
        await self._sandbox.pause()
        self._is_awake = False
        return snapshot

    @asynccontextmanager
    async def for_grading(self, with_its_files: bool) -> AsyncIterator[Sandbox]:
        if with_its_files:
            sandbox = await (await self.sandbox()).fork()
        else:
            sandbox = await self._sandboxes().create(f"{self._owner}.tests", (), self._image)
        async with discarding(sandbox):
            yield sandbox

    @asynccontextmanager
    async def untouched(self, files: Mapping[str, bytes]) -> AsyncIterator[Sandbox]:
        """A fresh sandbox that holds only these files."""
        async with self.for_grading(with_its_files=False) as sandbox:
            try:
                await sandbox.write(files)
            except PathError as error:
                raise SandboxError(f"the task's files cannot be written: {error}") from error
            yield sandbox

    async def close(self, is_over: bool) -> None:
        """Destroy the sandbox. Its snapshots are kept for resuming unless the episode is over."""
        with suppress(SandboxError):
            if is_over and self._snapshots:  # only a sandbox can remove them
                await self.sandbox()
            if self._sandbox:
                await self._sandbox.destroy(keep_snapshots=not is_over)
