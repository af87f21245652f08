"""Copies a version's weights to each node that has engines, once, before any of them pauses.

Each chunk is read once into Ray's object store, and the nodes pass it along a chain. So no node
sends more than one copy, however many there are. The driver's process handles only references.
"""

import asyncio
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from ray.exceptions import RayTaskError

from cluster.context import DriverContext
from cluster.nodes import Actor, ActorSlot, this_node
from cluster.supervisor import unless_dead, until_death
from cluster.transfer import CHUNK_BYTES, RemoteDir

CHUNKS_IN_FLIGHT = 4
"""On each link of the chain."""


@dataclass(eq=False)
class _NodeCopy:
    actor: Actor
    version: int | None = None
    folder: Path | None = None
    """Where that version lies on the node, once all of it has arrived."""


class Staging:
    def __init__(self, context: DriverContext) -> None:
        self._context = context
        self._copies: dict[str, _NodeCopy] = {}

    async def run_node(self, actor: Actor, slot: ActorSlot) -> None:
        await actor.__ray_ready__.remote()
        self._copies[slot.node] = _NodeCopy(actor)
        try:
            await until_death(actor)
        finally:
            del self._copies[slot.node]

    async def stage(self, version: int, nodes: Iterable[str]) -> None:
        """A node whose actor dies meanwhile is left out."""
        found = (self._copies[each] for each in set(nodes) if each in self._copies)
        if not (copies := [each for each in found if each.version != version]):
            return
        source, buffer = self._context.published.folder(version), str(version % 2)
        sizes = {e.name: e.stat().st_size for e in source.glob("[!.]*") if e.is_file()}
        folders: dict[_NodeCopy, Path] = {}
        for copy in copies:
            copy.version = None
            with unless_dead(copy.actor):
                folders[copy] = await copy.actor.begin.remote(buffer, [*sizes], [*sizes.values()])
        chunks = ((name, at) for name, size in sizes.items() for at in range(0, size, CHUNK_BYTES))

        reading = asyncio.Semaphore(CHUNKS_IN_FLIGHT)

        async def write(copy: _NodeCopy, name: str, offset: int, chunk: object) -> object:
            """`chunk` is the last node's, or None to read it. Returns this node's, if it lives."""
            with unless_dead(copy.actor):
                async with nullcontext() if chunk else reading:
                    given = chunk or self._context.transfer.chunk(source / name, offset)
                    call = copy.actor.write.options(num_returns=2)
                    size, own = call.remote(buffer, name, offset, given, copy is not copies[-1])
                    written = await size
                self._context.coordinator.status.staged_bytes += written
                return own
            folders.pop(copy, None)
            return None

        async def send() -> None:
            for name, offset in chunks:
                chunk = None
                for copy in [*folders]:
                    try:
                        chunk = await write(copy, name, offset, chunk)
                    except RayTaskError:
                        if chunk is None:
                            raise
                        chunk = await write(copy, name, offset, None)  # the last node has died

        await asyncio.gather(*(send() for _ in range(CHUNKS_IN_FLIGHT * len(copies))))
        for copy, folder in folders.items():
            copy.version, copy.folder = version, folder

    def weights(self, version: int, slot: ActorSlot) -> RemoteDir:
        """Where an engine finds the version. Without a copy on its node, it fetches its own."""
        copy = self._copies.get(slot.node)
        if copy and copy.folder and copy.version == version:
            return RemoteDir(copy.folder)
        return self._context.transfer.model(slot, self._context.published.folder(version))

    async def has_lost(self, weights: RemoteDir, slot: ActorSlot) -> bool:
        """Whether they were a node's copy, whose actor has died and taken them with it."""
        if weights.file_server or slot.node == this_node():
            return False
        if (copy := self._copies.get(slot.node)) and copy.folder == weights.folder:
            with unless_dead(copy.actor):
                await copy.actor.__ray_ready__.remote()
                return False
        return True
