"""A synthesis worker's process: it crawls sites into graphs, and writes tasks from graphs."""

from pathlib import Path

from rollouts.config import SourceConfig
from rollouts.durable import replacing
from rollouts.envs.protocol import Exchange, Task
from synth.graph import build_graph, read_graph, write_graph
from synth.navigation import NavigationWriter
from synth.pages import Page, fetch_pages


class SynthesisActor:
    def __init__(self) -> None:
        self._writers: dict[SourceConfig, NavigationWriter] = {}

    async def fetch(self, urls: list[str]) -> list[Page | None]:
        return await fetch_pages(urls)

    async def build(self, pages: list[Page], graph: Path) -> int:
        concepts = build_graph(pages)
        if not graph.exists():  # it does if a worker died just after this
            with replacing(graph) as partial:
                write_graph(partial, concepts)
        return len(concepts)

    async def task(self, source: SourceConfig, seed: int, bundles: Path) -> Task:
        return await self._writer(source).task(seed, bundles)

    async def solved_task(self, source: SourceConfig, seed: int) -> list[Exchange]:
        return await self._writer(source).solved_task(seed)

    def _writer(self, source: SourceConfig) -> NavigationWriter:
        if source not in self._writers:
            part = (0.0, source.held_out) if source.eval else (source.held_out, 1.0)
            self._writers[source] = NavigationWriter(read_graph(Path(str(source.graph))), part)
        return self._writers[source]
