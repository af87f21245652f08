"""A run's tasks, from files, gyms and synthesis workers. A source's nth task is always the same."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cluster.synthesis import Synthesizers
from rollouts.base.errors import InputError
from rollouts.base.seeds import derive_seed, task_seed
from rollouts.config.schema import Config
from rollouts.config.sources.common import SeededSource
from rollouts.config.sources.synthesized import SynthesizedSource
from rollouts.envs.factory import TaskEnvs
from rollouts.tasks.rows import bundle_of, seeded_task
from rollouts.tasks.task_file import TaskFile
from rollouts.types.synthesized import row_of
from rollouts.types.tasks import Exchange, Task
from synth.tasks.solver import solve

SYNTHESIS_WORKERS = 2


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
        self.synthesizers = Synthesizers(SYNTHESIS_WORKERS * bool(self._generated), config)

    async def check_generators(self) -> list[str]:
        """Raises `InputError` now if a graph gives no task. Returns notices for the user."""
        notices = []
        for source in self._generated:
            await self.task(source, 0)
            notices += await self.synthesizers.do(lambda each: each.notices.remote(source))  # noqa: B023
        return notices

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
