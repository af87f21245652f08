"""A synthesis worker's process: it fetches and explores pages, and writes or generates tasks."""

from functools import cache
from pathlib import Path
from typing import Protocol

from rollouts.config.schema import Config
from rollouts.config.sources.synthesized import AssignmentSource, GraphSource, MixConfig
from rollouts.store.records import WriterStatus
from rollouts.tasks.bundles import write_bundle
from rollouts.types.tasks import Exchange, Task
from synth.assignments.generator import SourceGenerator
from synth.graph.outline import Boilerplate, outline_encoded
from synth.graph.store import read_graph
from synth.site import Site, Split
from synth.tasks.mix import without_model
from synth.tasks.stream import Stream, WriterContext
from synth.tasks.supply import Supply
from synth.web.fetch import Fetcher, FetchReply, FetchRequest
from synth.web.scope import Scope


class _Source(Protocol):
    """A `[[tasks]]` entry whose tasks are made as the run goes on."""

    notices: list[str]

    async def task(self, seed: int) -> tuple[Task, bytes]:
        """Returns the task for this seed, and its bundle."""


class SynthesisActor:
    def __init__(self, config: Config | None = None) -> None:
        """`config` is None for a crawl, which only fetches and explores pages."""
        self._config = config or Config()
        self._fetcher = cache(Fetcher)
        self._graph = cache(read_graph)
        self._site = cache(lambda graph: WriterContext(Site(self._graph(Path(graph)))))
        self._stream = cache(self._new_stream)
        self._source = cache(self._new_source)
        self._supplies: dict[int, Supply] = {}

    async def fetch(self, scope: Scope, request: FetchRequest) -> FetchReply:
        return await self._fetcher(scope).fetch(request)

    async def explore(self, pages: list[bytes], boilerplate: Boilerplate) -> bytes:
        return outline_encoded(pages, boilerplate)

    async def notices(self, source: int) -> list[str]:
        return self._source(source).notices

    async def task(self, source: int, seed: int, bundles: Path) -> Task:
        task, bundle = await self._source(source).task(seed)
        write_bundle(bundles, bundle)
        return task

    async def ready_task(self, source: int, seed: int, bundles: Path) -> Task | None:
        """The task of a source with a model, or None if it has none ready."""
        if made := await self._supply(source, bundles).draw(seed):
            write_bundle(bundles, made.bundle)
            return made.for_run()[0]
        return None

    async def writer_status(self, source: int) -> WriterStatus:
        return self._supplies[source].status() if source in self._supplies else WriterStatus()

    async def solved_task(self, source: int, seed: int) -> list[Exchange]:
        return (await self._stream(source).draw(seed)).solution

    def _new_source(self, number: int) -> _Source:
        if isinstance(self._config.tasks[number], AssignmentSource):
            return SourceGenerator(self._config, number, self._graph)
        return self._stream(number)

    def _new_stream(self, number: int) -> Stream:
        """A source's structural tasks. One that has only a model's gets the default types."""
        source = self._graph_source(number)
        mix = without_model(source.mix) or MixConfig(domains=source.mix.domains)
        part = Split(source.held_out, source.eval)
        return Stream(self._site(source.graph), mix, part, self._config.sampling.max_turns)

    def _supply(self, number: int, bundles: Path) -> Supply:
        if number not in self._supplies:
            source, max_turns = self._graph_source(number), self._config.sampling.max_turns
            structural = self._stream(number) if without_model(source.mix) else None
            site = self._site(source.graph).site
            self._supplies[number] = Supply(site, source, structural, max_turns, bundles.parent)
        return self._supplies[number]

    def _graph_source(self, number: int) -> GraphSource:
        source = self._config.tasks[number]
        assert isinstance(source, GraphSource)
        return source
