"""A run's tasks, from files and from synthesis workers. A source's nth task is always the same.

The workers run on the driver's node, where the graphs are.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cluster.actors.synthesis import SynthesisActor
from cluster.nodes import Seat, this_node
from cluster.supervisor import Desk, Supervisor
from rollouts.config import Config
from rollouts.envs.protocol import Exchange, Task
from rollouts.envs.task_file import TaskFile
from rollouts.seeds import derive_seed
from synth.crawl import Fetcher, crawl

SYNTHESIS_WORKERS = 2


class TaskFeed:
    def __init__(self, config: Config, files: Mapping[int, Sequence[Task]], bundles: Path) -> None:
        self._config = config
        self._bundles = bundles
        self._files = {
            number: TaskFile(tasks, derive_seed(config.seed, "order", number))
            for number, tasks in files.items()
        }
        has_graph = any(source.graph for source in config.tasks)
        self._desks = [Desk() for _ in range(SYNTHESIS_WORKERS * has_graph)]

    def staff(self, supervisor: Supervisor) -> None:
        for desk in self._desks:
            seat = Seat(this_node())
            supervisor.start(supervisor.hold("synthesis worker", SynthesisActor, seat, desk.staff))

    async def explore(self, url: str, graph: Path) -> int:
        """Have the workers crawl a site into a new graph. Returns the number of its concepts."""

        def fetcher(desk: Desk) -> Fetcher:
            return lambda urls: desk.do(lambda actor, _: actor.fetch.remote(urls))

        pages = await crawl(url, list(map(fetcher, self._desks)))
        concepts: int = await self._desks[0].do(lambda actor, _: actor.build.remote(pages, graph))
        return concepts

    async def check_graphs(self) -> None:
        """Raise `InputError` now if a graph cannot give a task."""
        for source in range(len(self._config.tasks)):
            await self.task(source, 0)

    async def task(self, source: int, index: int) -> Task:
        if source in self._files:
            return self._files[source].task(index)
        seed = derive_seed(self._config.seed, "task", source, index)
        entry, desk = self._config.tasks[source], self._desks[index % SYNTHESIS_WORKERS]
        task: Task = await desk.do(lambda actor, _: actor.task.remote(entry, seed, self._bundles))
        return task

    async def solved_task(self, source: int, index: int) -> list[Exchange]:
        """An episode of a graph's scripted solver."""
        seed = derive_seed(self._config.seed, "solved", index)
        entry, desk = self._config.tasks[source], self._desks[index % SYNTHESIS_WORKERS]
        played: list[Exchange] = await desk.do(lambda each, _: each.solved_task.remote(entry, seed))
        return played
