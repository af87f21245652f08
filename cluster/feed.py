"""A run's tasks, from files, gyms and synthesis workers.

A source's nth task is always the same, unless a model writes its tasks.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from cluster.synthesis import Synthesizers
from rollouts.base.errors import InputError, RunError
from rollouts.base.seeds import derive_seed, task_seed
from rollouts.config.schema import Config
from rollouts.config.sources.common import SeededSource
from rollouts.config.sources.synthesized import GraphSource, SynthesizedSource
from rollouts.envs.factory import TaskEnvs
from rollouts.store.records import WriterStatus
from rollouts.tasks.rows import bundle_of, seeded_task
from rollouts.tasks.task_file import TaskFile
from rollouts.types.synthesized import row_of
from rollouts.types.tasks import Exchange, Task
from synth.tasks.solver import solve

SYNTHESIS_WORKERS = 2
RETRY_S = 1.0
"""How long a source that had no task ready is left alone."""


class TaskFeed:
    def __init__(self, config: Config, files: Mapping[int, Sequence[Task]], bundles: Path) -> None:
        self._config = config
        self._bundles = bundles
        self._task_envs = TaskEnvs(config)
        self._files = {
            number: TaskFile(tasks, derive_seed(config.seed, "order", number))
            for number, tasks in files.items()
        }
        self._generated = [
            n for n, each in enumerate(config.tasks) if isinstance(each, SynthesizedSource)
        ]
        self.written = [
            n for n, e in enumerate(config.tasks) if isinstance(e, GraphSource) and e.writer
        ]
        """The sources with a model."""
        self._missed_at: dict[int, float] = {}
        self.synthesizers = Synthesizers(SYNTHESIS_WORKERS * bool(self._generated), config)

    async def check_generators(self) -> list[str]:
        """Raises `InputError` now if a graph gives no task. Returns notices for the user."""
        notices = []
        for source in self._generated:
            entry = self._config.tasks[source]
            if isinstance(entry, GraphSource) and entry.mix.types.keys() == {"written"}:
                continue
            await self.task(source, 0)
            notices += await self.synthesizers.do(lambda each: each.notices.remote(source))  # noqa: B023
        return notices

    async def draw_written(self, source: int, index: int) -> Task | tuple[int, ...]:
        """The task, or the sources that can stand in if a model has none ready. Else it waits."""
        config = self._config
        trained = [n for n, e in enumerate(config.tasks) if not (e.eval or config.is_collecting)]
        seed = task_seed(config.seed, source, index // config.plays(source))
        job = (source, seed, self._bundles)
        while True:
            task: Task | None = await self.synthesizers.do_for(
                source, lambda e: e.ready_task.remote(*job)
            )
            if task:
                return task
            self._missed_at[source] = now = time.monotonic()
            rested = (n for n in trained if self._missed_at.get(n, -RETRY_S) + RETRY_S <= now)
            if others := tuple(rested):
                return others
            left = [await self._writer(each) for each in trained or [source]]
            if all(each.has_ended for each in left):
                problem = (await self._writer(source)).problem
                raise RunError(f"tasks[{source}].writer has no more tasks: {problem}.")
            await asyncio.sleep(RETRY_S)

    async def writers(self) -> dict[str, WriterStatus]:
        return {self._config.tasks[each].name: await self._writer(each) for each in self.written}

    async def _writer(self, source: int) -> WriterStatus:
        status: WriterStatus = await self.synthesizers.do_for(
            source, lambda actor: actor.writer_status.remote(source)
        )
        return status

    async def task(self, source: int, index: int) -> Task:
        index //= self._config.plays(source)
        if isinstance(self._config.tasks[source], SeededSource):
            return seeded_task(self._config, source, index)
        if source in self._files:
            return self._files[source].task(index)
        job = (source, task_seed(self._config.seed, source, index), self._bundles)
        task: Task = await self.synthesizers.do(lambda actor: actor.task.remote(*job))
        return task

    async def solved_task(self, source: int, index: int) -> list[Exchange]:
        """Returns the scripted solver's episode on one synthesized task, for SFT."""
        if source not in self._files:
            job = (source, derive_seed(self._config.seed, "solved", index))
            drawn: list[Exchange] = await self.synthesizers.do(lambda e: e.solved_task.remote(*job))
            return drawn
        task = self._files[source].task(index)
        bundle = bundle_of(self._config.tasks[source], task, self._bundles)
        environment = self._task_envs.environment(source, task, bundle.data)
        if played := await solve(row_of(task), environment):
            return played
        raise InputError(f"tasks[{source}]: the solver fails {task.id}. Has it been edited?")
