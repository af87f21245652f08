"""A synthesis worker's process: it crawls sites into graphs, and writes tasks from graphs."""

from pathlib import Path

from rollouts.durable import replacing
from rollouts.envs.protocol import Exchange, Task
from synth.graph import build_graph, read_graph, write_graph
from synth.navigation import NavigationWriter
from synth.pages import Page, fetch_pages


class SynthesisActor:
    def __init__(self) -> None:
        self._writers: dict[str, NavigationWriter] = {}

    async def fetch(self, urls: list[str]) -> list[Page | None]:
        return await fetch_pages(urls)

    async def build(self, pages: list[Page], graph: Path) -> int:
        concepts = build_graph(pages)
        if not graph.exists():  # it does if a worker died just after this
            with replacing(graph) as partial:
                write_graph(partial, concepts)
        return len(concepts)

    async def task(self, graph: str, seed: int, bundles: Path) -> Task:
        return await self._writer(graph).task(seed, bundles)

    async def solved_task(self, graph: str, seed: int) -> list[Exchange]:
        return await self._writer(graph).solved_task(seed)

    def _writer(self, graph: str) -> NavigationWriter:
        if graph not in self._writers:
            self._writers[graph] = NavigationWriter(read_graph(Path(graph)))
        return self._writers[graph]
