"""Copies a version's weights to each node that has engines, once, before any of them pauses.

Each chunk is read once into Ray's object store, and the nodes pass it along a chain. So no node
sends more than one copy, however many there are. The driver's process handles only references.
A node with a trainer's rank is left out of the chain, as that rank has gathered the weights anyway.

A copy's place is its node's id or, for attached servers, their machine's address.
"""

import asyncio
from collections.abc import Awaitable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from ray.exceptions import RayError, RayTaskError

from cluster.context import DriverContext
from cluster.nodes import Actor, ActorSlot, this_node
from cluster.supervisor import unless_dead, until_death
from cluster.trainer_group import RankActors
from cluster.transfer import CHUNK_BYTES, CHUNKS_IN_FLIGHT, RemoteDir


@dataclass(eq=False)
class _NodeCopy:
    actor: Actor
    version: int | None = None
    folder: Path | None = None
    """Where that version lies on the node, once all of it has arrived."""
    written: tuple[int, str] | None = None
    """The version and the name of a file that a rank on the node has written."""


class Staging:
    def __init__(self, context: DriverContext) -> None:
        self._context = context
        self._copies: dict[str, _NodeCopy] = {}

    async def run_node(self, actor: Actor, slot: ActorSlot, place: str | None = None) -> None:
        await actor.__ray_ready__.remote()
        self._copies[place or slot.node] = _NodeCopy(actor)
        try:
            await until_death(actor)
        finally:
            del self._copies[place or slot.node]

    def holder(self, place: str) -> Actor | None:
        return self._copies[place].actor if place in self._copies else None

    def file_sizes(self, version: int) -> dict[str, int]:
        files = self._context.published.folder(version).glob("[!.]*")
        return {each.name: each.stat().st_size for each in files if each.is_file()}

    async def publish(self, ranks: RankActors, version: int) -> None:
        """Has the first rank on each node write the weights there, and one for the driver's node.

        That node always gets them, so that they outlive the trainer and every other copy.
        """
        context, here = self._context, this_node()
        for copy in self._copies.values():
            copy.written = None
            if copy.version is not None and copy.version % 2 == version % 2:
                copy.version = None
        with context.published.writing(version) as file:
            copies = {node: self._copies[node] for node in ranks.leaders if node in self._copies}
            files = {here: file}
            for node, copy in copies.items():
                with unless_dead(copy.actor):
                    files[node] = await copy.actor.file.remote(str(version % 2), file.name)

            def write(rank: int, actor: Actor, slot: ActorSlot) -> Awaitable[dict[str, str]]:
                own = files.get(slot.node) if ranks.leaders[slot.node] == rank else None
                sends = not rank and here not in ranks.leaders
                driver = context.transfer.remote_dir(slot, file.parent) if sends else None
                call: Awaitable[dict[str, str]] = actor.publish.remote(own, driver, file.name)
                return call

            try:
                for name, text in (await ranks.each(write))[0].items():
                    file.with_name(name).write_text(text)
            except RayTaskError as error:
                if copies and isinstance(error.cause, FileNotFoundError):
                    raise RayError("a node's copy of the weights is lost") from error
                raise
        for node in copies.keys() & files.keys():
            copies[node].written = (version, file.name)
        context.coordinator.status.staged_bytes += (here not in ranks.leaders) * file.stat().st_size

    async def stage(self, version: int, places: Iterable[str]) -> None:
        """A node whose actor dies meanwhile is left out."""
        found = (self._copies[each] for each in set(places) if each in self._copies)
        if not (copies := [each for each in found if each.version != version]):
            return
        source, buffer = self._context.published.folder(version), str(version % 2)
        sizes = self.file_sizes(version)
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
                    passes_on = copy is not copies[-1]
                    call = copy.actor.write.options(num_returns=2)
                    size, own = call.remote(buffer, name, offset, given, passes_on)
                    written = await size
                self._context.coordinator.status.staged_bytes += written
                return own
            folders.pop(copy, None)
            return None

        async def send() -> None:
            for name, offset in chunks:
                chunk = None
                for copy in [each for each in folders if each.written != (version, name)]:
                    try:
                        chunk = await write(copy, name, offset, chunk)
                    except RayTaskError:
                        if chunk is None:
                            raise
                        chunk = await write(copy, name, offset, None)  # the last node has died

        await asyncio.gather(*(send() for _ in range(CHUNKS_IN_FLIGHT * len(copies))))
        for copy, folder in folders.items():
            copy.version, copy.folder = version, folder

    def folder(self, version: int, place: str) -> Path | None:
        copy = self._copies.get(place)
        return copy.folder if copy and copy.version == version else None

    def weights(self, version: int, slot: ActorSlot) -> RemoteDir:
        """Where an engine finds the version. Without a copy on its node, it fetches its own."""
        if folder := self.folder(version, slot.node):
            return RemoteDir(folder)
        return self._context.transfer.model(slot, self._context.published.folder(version))

    async def has_lost(self, weights: RemoteDir, place: str) -> bool:
        """Whether they were a node's copy, whose actor has died and taken them with it."""
        if weights.file_server or place == this_node():
            return False
        if (copy := self._copies.get(place)) and copy.folder == weights.folder:
            with unless_dead(copy.actor):
                await copy.actor.__ray_ready__.remote()
                return False
        return True
