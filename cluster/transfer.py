"""Carries folders between the driver's node and the others, through Ray: nodes share no disk.

On the driver's node nothing is copied.
"""

import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

from cluster.nodes import Actor, Seat, spawn, this_node
from rollouts.base.scratch import scratch_folder

CHUNK_BYTES = 2**24


class Depot:
    """The driver's disk, for other nodes. It has no state, and each call can be repeated."""

    def read(self, file: Path, offset: int) -> bytes | None:
        try:
            with file.open("rb") as opened:
                return os.pread(opened.fileno(), CHUNK_BYTES, offset)
        except FileNotFoundError:  # since it was listed
            return None

    def write(self, file: Path, offset: int, chunk: bytes) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        with file.open("r+b") as opened:
            opened.seek(offset)
            opened.write(chunk)


class Parcel(NamedTuple):
    """A folder on the driver's node, as one actor can reach it."""

    folder: Path
    files: tuple[Path, ...] = ()
    depot: Actor | None = None
    """None for an actor on that node."""


class Courier:
    """Makes parcels, in the driver."""

    def parcel(self, seat: Seat, folder: Path, files: Iterable[Path] = ()) -> Parcel:
        if seat.node == this_node():
            return Parcel(folder)
        return Parcel(folder, tuple(file.relative_to(folder) for file in files), self._depot)

    def model(self, seat: Seat, folder: Path, weights: bool = True) -> Parcel:
        files = (each for each in folder.glob("[!.]*") if each.is_file())
        heavy = () if weights else (".safetensors", ".bin", ".pt")
        return self.parcel(seat, folder, (each for each in files if each.suffix not in heavy))

    @cached_property
    def _depot(self) -> Actor:
        return spawn(Depot, Seat(this_node()), max_restarts=-1, max_task_retries=10)


@asynccontextmanager
async def fetched(parcel: Parcel) -> AsyncIterator[Path]:
    if parcel.depot is None:
        yield parcel.folder
        return
    with scratch_folder() as scratch:
        folder = scratch / "parcel"
        for file in parcel.files:
            for offset in count(0, CHUNK_BYTES):
                chunk = await parcel.depot.read.remote(parcel.folder / file, offset)
                if chunk is not None:
                    Depot().write(folder / file, offset, chunk)
                if chunk is None or len(chunk) < CHUNK_BYTES:
                    break
        yield folder


@asynccontextmanager
async def sending(parcel: Parcel) -> AsyncIterator[Path]:
    """Yields a folder to make and fill. When the block ends, its files are in the parcel's."""
    if parcel.depot is None:
        yield parcel.folder
        return
    with scratch_folder() as scratch:
        folder = scratch / "parcel"
        yield folder
        for file in filter(Path.is_file, folder.rglob("*")):
            for offset in range(0, file.stat().st_size or 1, CHUNK_BYTES):
                target = parcel.folder / file.relative_to(folder)
                await parcel.depot.write.remote(target, offset, Depot().read(file, offset))
