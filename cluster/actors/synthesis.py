"""A synthesis worker's process: it fetches and explores pages, and writes or generates tasks."""

from functools import cache, partial
from pathlib import Path

import msgspec

from rollouts.config import Config
from rollouts.envs.bundles import write_bundle
from rollouts.envs.protocol import Exchange, Task
from synth.assignments.generator import SourceGenerator
from synth.graph.outline import Furniture, outline_encoded
from synth.graph.store import read_graph
from synth.site import Part, Site
from synth.tasks.stream import Stream, Workroom
from synth.web.fetch import Fetcher, Reply, Request
from synth.web.scope import Scope


class SynthesisActor:
    def __init__(self, config: Config | None = None) -> None:
        """A crawl has no config."""
        self._config = config or Config()
        self._fetcher = cache(Fetcher)
        self._room = cache(lambda graph: Workroom(Site(read_graph(Path(graph)))))
        self._stream = cache(self._new_stream)
        self._generator = cache(partial(SourceGenerator, self._config))

    async def fetch(self, scope: Scope, request: Request) -> Reply:
        return await self._fetcher(scope).fetch(request)

    async def explore(self, pages: list[bytes], furniture: Furniture) -> bytes:
        return outline_encoded(pages, furniture)

    async def notices(self, source: int) -> list[str]:
        maker = self._generator if self._config.tasks[source].type else self._stream
        return maker(source).notices

    async def task(self, source: int, seed: int, bundles: Path) -> Task:
        if self._config.tasks[source].type:
            task, bundle, _ = self._generator(source).draw(seed)
        else:
            row, bundle, _ = await self._stream(source).draw(seed)
            task = Task(row.id, msgspec.json.encode(row).decode(), f"{row.type} in {row.topic}")
        write_bundle(bundles, bundle)
        return task

    async def solved_task(self, source: int, seed: int) -> list[Exchange]:
        return (await self._stream(source).draw(seed)).solution

    def _new_stream(self, number: int) -> Stream:
        source = self._config.tasks[number]
        part = Part(source.held_out, source.eval)
        return Stream(self._room(source.graph), source.mix, part, self._config.sampling.max_turns)
