"""Runs many episodes on one event loop, as the scheduler orders them."""

import asyncio
from functools import partial

from rollouts.agent.env_factory import EnvFactory
from rollouts.agent.episode import Episode
from rollouts.agent.orders import StartEpisode, WorkerContext
from rollouts.scheduler.commands import CancelTrajectory, MoveTrajectory, RankTrajectory

CLOSE_TIMEOUT_S = 2.0
"""How long environments get to close as a run stops."""

EpisodeOrder = StartEpisode | RankTrajectory | MoveTrajectory | CancelTrajectory


class EpisodeWorker:
    def __init__(self, factory: EnvFactory, worker_context: WorkerContext) -> None:
        self._factory, self._worker_context = factory, worker_context
        self._current: dict[int, tuple[Episode, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # superseded attempts too, while they close
        self._fault: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def serve(self) -> None:
        """Raises if an episode hits an internal error. Environment errors are only reported."""
        await self._fault

    def fail(self, error: BaseException) -> None:
        if not self._fault.done():
            self._fault.set_exception(error)

    def handle_order(self, order: EpisodeOrder) -> None:
        if isinstance(order, StartEpisode):
            episode = Episode(order, self._factory.env(order), self._worker_context)
            task = asyncio.create_task(episode.run())
            task.add_done_callback(partial(self._retire, order.trajectory))
            self._tasks.add(task)
            self._current[order.trajectory] = (episode, task)
        elif order.trajectory in self._current:
            episode, task = self._current[order.trajectory]
            if isinstance(order, RankTrajectory):
                episode.rerank(order.rank)
            elif isinstance(order, MoveTrajectory):
                episode.move(order.engine)
            else:
                episode.is_over = True
                task.cancel()

    async def stop(self) -> None:
        """Leave the running episodes pending, and end their processes."""
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CLOSE_TIMEOUT_S)
        await self._factory.close()

    def _retire(self, trajectory: int, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if trajectory in self._current and self._current[trajectory][1] is task:
            del self._current[trajectory]
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)
