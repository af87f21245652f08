"""Copies a version's weights to each node that has engines, once, before any of them pauses.

Each chunk is read once into Ray's object store, from which all the nodes take it. The driver's
process handles only references.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cluster.context import DriverContext
from cluster.nodes import Actor, ActorSlot, this_node
from cluster.supervisor import unless_dead, until_death
from cluster.transfer import CHUNK_BYTES, RemoteDir

CHUNKS_IN_FLIGHT = 4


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

        async def write(copy: _NodeCopy, name: str, offset: int, chunk: object) -> None:
            with unless_dead(copy.actor):
                written = await copy.actor.write.remote(buffer, name, offset, chunk)
                self._context.coordinator.status.staged_bytes += written
                return
            folders.pop(copy, None)

        async def send() -> None:
            for name, offset in chunks:
                chunk = self._context.transfer.chunk(source / name, offset)
                await asyncio.gather(*(write(copy, name, offset, chunk) for copy in [*folders]))

        await asyncio.gather(*(send() for _ in range(CHUNKS_IN_FLIGHT)))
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
