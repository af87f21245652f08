"""Copies folders between the driver's node and the others through Ray, as nodes share no disk.

On the driver's node nothing is copied.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

from cluster.nodes import Actor, ActorSlot, spawn, this_node
from rollouts.base.scratch import scratch_folder

CHUNK_BYTES = 2**24
CHUNKS_IN_FLIGHT = 4
"""Between any two nodes."""


class FileServer:
    """Serves the driver's disk to other nodes. It is stateless, and every call is idempotent."""

    def read(self, file: Path, offset: int) -> bytes | None:
        try:
            with file.open("rb") as opened:
                return os.pread(opened.fileno(), CHUNK_BYTES, offset)
        except FileNotFoundError:  # it was removed after it was listed
            return None

    def write(self, file: Path, offset: int, chunk: bytes) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        with file.open("r+b") as opened:
            opened.seek(offset)
            opened.write(chunk)


class RemoteDir(NamedTuple):
    """A folder on the driver's node, as one actor can reach it."""

    folder: Path
    files: tuple[Path, ...] = ()
    file_server: Actor | None = None
    """None for an actor on the driver's node, which uses the folder directly."""


class FileTransfer:
    """Runs in the driver, and makes a `RemoteDir` for each folder that an actor needs."""

    def remote_dir(self, slot: ActorSlot, folder: Path, files: Iterable[Path] = ()) -> RemoteDir:
        if slot.node == this_node():
            return RemoteDir(folder)
        return RemoteDir(
            folder, tuple(file.relative_to(folder) for file in files), self._file_server
        )

    def model(self, slot: ActorSlot, folder: Path, weights: bool = True) -> RemoteDir:
        files = (each for each in folder.glob("[!.]*") if each.is_file())
        heavy = () if weights else (".safetensors", ".bin", ".pt")
        return self.remote_dir(slot, folder, (each for each in files if each.suffix not in heavy))

    def chunk(self, file: Path, offset: int) -> object:
        """A reference to a chunk of one of the driver's files, to pass to actors."""
        return self._file_server.read.remote(file, offset)

    @cached_property
    def _file_server(self) -> Actor:
        return spawn(FileServer, ActorSlot(this_node()), max_restarts=-1, max_task_retries=10)


@asynccontextmanager
async def fetched(remote_dir: RemoteDir) -> AsyncIterator[Path]:
    if remote_dir.file_server is None:
        yield remote_dir.folder
        return
    with scratch_folder() as scratch:
        folder = scratch / "files"
        for file in remote_dir.files:
            for offset in count(0, CHUNK_BYTES):
                chunk = await remote_dir.file_server.read.remote(remote_dir.folder / file, offset)
                if chunk is not None:
                    FileServer().write(folder / file, offset, chunk)
                if chunk is None or len(chunk) < CHUNK_BYTES:
                    break
        yield folder


@asynccontextmanager
async def sending(remote_dir: RemoteDir) -> AsyncIterator[Path]:
    """Yields a path to create and fill. When the block ends, its files are in `remote_dir`."""
    if remote_dir.file_server is None:
        yield remote_dir.folder
        return
    with scratch_folder() as scratch:
        folder = scratch / "files"
        yield folder
        for file in filter(Path.is_file, folder.rglob("*")):
            await upload(file, remote_dir, file.relative_to(folder))


async def upload(file: Path, remote_dir: RemoteDir, name: Path | str) -> None:
    """Copies a file from another node into a folder on the driver's."""
    offsets = iter(range(0, file.stat().st_size or 1, CHUNK_BYTES))

    async def send() -> None:
        assert remote_dir.file_server
        for offset in offsets:
            chunk = FileServer().read(file, offset)
            await remote_dir.file_server.write.remote(remote_dir.folder / name, offset, chunk)

    await asyncio.gather(*(send() for _ in range(CHUNKS_IN_FLIGHT)))
