"""Builds the SFT cold start's batches. Data sources take turns, and reshuffle each epoch."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, Protocol

from rollouts.base.errors import InputError
from rollouts.base.seeds import derive_seed
from rollouts.base.user_code import load_function
from rollouts.config.rules import NO_EXAMPLES
from rollouts.config.schema import Config
from rollouts.config.sources.common import HostedSource
from rollouts.config.sources.files import EnvSource
from rollouts.envs.factory import TaskEnvs
from rollouts.tasks.loading import TaskFiles, has_solutions
from rollouts.trainer.cold_start.best import best_trajectories
from rollouts.trainer.cold_start.chats import read_chats
from rollouts.trainer.cold_start.demonstrations import Demonstration
from rollouts.trainer.cold_start.solvers import Solver, play
from rollouts.types.tasks import EnvError, Exchange, Task


class SftData(NamedTuple):
    """The SFT data. It is read before Ray starts, so that a bad file is found at once."""

    collections: Sequence[Sequence[Demonstration]] = ()
    solvers: Mapping[int, Solver | None] = {}
    """The solver of each source that has one. None stands for the synthesized tasks' solver."""


class SolvedTasks(Protocol):
    async def task(self, source: int, index: int) -> Task: ...

    async def solved_task(self, source: int, index: int) -> list[Exchange]: ...


def read_sft_data(config: Config, files: TaskFiles) -> SftData:
    if not (cold := config.cold_start).steps:
        return SftData()
    collections = [read_chats(Path(name)) for name in cold.chats]
    collections += [best_trajectories(Path(name), cold.best_share) for name in cold.runs]
    solvers: dict[int, Solver | None] = {}
    for number, source in enumerate(config.tasks):
        if isinstance(source, EnvSource) and source.solver and not source.eval:
            solvers[number] = load_function(source.solver, f"tasks[{number}].solver")
        elif not (source.eval or isinstance(source, HostedSource)) and has_solutions(
            source, files.get(number, [])
        ):
            solvers[number] = None
    if not (collections or solvers):
        raise InputError(NO_EXAMPLES)
    return SftData(collections, solvers)


class SftBatches:
    def __init__(self, config: Config, sft_data: SftData, feed: SolvedTasks) -> None:
        self._config, self._sft_data, self._feed = config, sft_data, feed
        self._envs = TaskEnvs(config)
        self._order = cache(self._shuffled)
        self._suppliers: list[Callable[[int], Awaitable[Demonstration]]] = [
            partial(self._solved, number) for number in sft_data.solvers
        ]
        self._suppliers += [partial(self._stored, n) for n in range(len(sft_data.collections))]

    async def batch(self, step: int) -> list[Demonstration]:
        size, suppliers = self._config.cold_start.batch_size, self._suppliers
        turns = (divmod(place, len(suppliers)) for place in range(step * size, (step + 1) * size))
        return await asyncio.gather(*(suppliers[which](index) for index, which in turns))

    async def aclose(self) -> None:
        await self._envs.close()

    async def _solved(self, number: int, index: int) -> Demonstration:
        config, source = self._config, self._config.tasks[number]
        origin, preface = f"tasks[{number}], solved task {index}", config.preface(source)
        if (solver := self._sft_data.solvers[number]) is None:
            played = await self._feed.solved_task(number, index)
            return Demonstration(origin, played, None, preface, may_be_cut=True)
        task = await self._feed.task(number, index)
        env = self._envs.environment(number, task, b"")
        seed = derive_seed(config.seed, "solved", number, index, bits=31)
        try:
            return Demonstration(origin, await play(solver, env, task, seed, config), None, preface)
        except EnvError as error:
            raise InputError(f"tasks[{number}].solver, on task {task.id}: {error}.") from error

    async def _stored(self, number: int, index: int) -> Demonstration:
        epoch, place = divmod(index, len(self._sft_data.collections[number]))
        return self._order(number, epoch)[place]

    def _shuffled(self, number: int, epoch: int) -> list[Demonstration]:
        collection = self._sft_data.collections[number]
        shuffler = random.Random(derive_seed(self._config.seed, "cold start", number, epoch))
        return shuffler.sample(collection, len(collection))
