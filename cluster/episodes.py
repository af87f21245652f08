"""The run's episode workers, as the driver sees them, and which of them has each trajectory.

A worker holds nothing that counts until it is committed. So when one dies, its trajectories are
simply started again on another, from the store.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from cluster.actors.episodes import Connect
from cluster.context import DriverContext
from cluster.nodes import Actor, ActorSlot
from cluster.supervisor import first_of, unless_dead
from cluster.transfer import RemoteDir
from rollouts.agent.env_factory import RunFiles
from rollouts.agent.reports import Report
from rollouts.agent.worker import EpisodeOrder
from rollouts.base.mailbox import Mailbox
from rollouts.base.user_code import import_root
from rollouts.config.code_files import code_files
from rollouts.config.file import code_paths
from rollouts.scheduler.commands import CancelTrajectory, MoveTrajectory, RankTrajectory

ORDERS_PER_MESSAGE = 512


@dataclass(eq=False)
class _Worker:
    actor: Actor
    orders: Mailbox[EpisodeOrder | Connect] = field(default_factory=Mailbox)
    trajectories: set[int] = field(default_factory=set)
    bundles: set[bytes] = field(default_factory=set)
    has_left: asyncio.Event = field(default_factory=asyncio.Event)


class Episodes:
    def __init__(
        self,
        context: DriverContext,
        on_reports: Callable[[list[Report]], None],
        on_death: Callable[[int], None],
    ) -> None:
        self.live: dict[int, _Worker] = {}
        self.max_context: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._context = context
        self._on_reports = on_reports
        self._on_death = on_death
        self._numbers = count()
        self._engines: dict[int, Actor] = {}
        self._owners: dict[int, _Worker] = {}
        self._waiting: dict[int, None] = {}

    async def run_worker(self, actor: Actor, slot: ActorSlot) -> None:
        context, number = self._context, next(self._numbers)
        tokenizer = context.transfer.model(slot, context.model, weights=False)
        files = RunFiles(
            context.code,
            [str(e.resolve()) for e in (context.run_dir.path, context.run_dir.journal)],
        )
        await actor.start.remote(context.config, tokenizer, self._code(slot), context.needs, files)
        max_context = await asyncio.shield(self.max_context)
        await actor.configure.remote(number, max_context, context.coordinator.run_id)
        worker = self.live[number] = _Worker(actor)
        try:
            for engine in self._engines.items():
                worker.orders.put(Connect(*engine))
            self.assign()
            await first_of(self._collect(actor), self._send(worker), actor.serve.remote())
        finally:
            del self.live[number]
            worker.has_left.set()
            if not context.supervisor.is_stopping:
                self._on_death(number)
                for trajectory in sorted(worker.trajectories):
                    self.begin(trajectory)
                self.assign()

    def add_engine(self, number: int, actor: Actor) -> None:
        self._engines[number] = actor
        for worker in self.live.values():
            worker.orders.put(Connect(number, actor))

    def remove_engine(self, number: int) -> None:
        self._engines.pop(number, None)

    def begin(self, trajectory: int) -> None:
        """Queues a trajectory. The next `assign` sends it to a worker, in its state by then."""
        self.release(trajectory)
        self._waiting[trajectory] = None

    def release(self, trajectory: int) -> None:
        if worker := self._owners.pop(trajectory, None):
            worker.trajectories.remove(trajectory)

    def forward(self, order: RankTrajectory | MoveTrajectory | CancelTrajectory) -> None:
        if worker := self._owners.get(order.trajectory):
            worker.orders.put(order)

    def assign(self) -> None:
        if not (self._waiting and self.live):
            return
        waiting, self._waiting = self._waiting, {}
        for start in self._context.coordinator.episodes(waiting):
            worker = min(self.live.values(), key=lambda each: len(each.trajectories))
            worker.trajectories.add(start.trajectory)
            has_bundle = start.bundle in worker.bundles
            worker.orders.put(replace(start, bundle=b"") if has_bundle else start)
            if start.is_bundle_kept:
                worker.bundles.add(start.bundle)
            self._owners[start.trajectory] = worker

    async def stop(self) -> None:
        """Returns once all that the workers have sampled is committed."""

        async def stop_one(worker: _Worker) -> None:
            with unless_dead(worker.actor):
                await worker.actor.stop.remote()
            await worker.has_left.wait()

        await asyncio.gather(*map(stop_one, self.live.values()), return_exceptions=True)

    def _code(self, slot: ActorSlot) -> dict[str, RemoteDir]:
        remote_dir, paths = self._context.transfer.remote_dir, code_paths(self._context.config)
        return {e: remote_dir(slot, import_root(Path(e)), code_files(Path(e))) for e in paths}

    async def _collect(self, actor: Actor) -> None:
        while reports := await actor.collect.remote():
            self._on_reports(reports)

    async def _send(self, worker: _Worker) -> None:
        while True:
            orders = await worker.orders.take()
            for start in range(0, len(orders), ORDERS_PER_MESSAGE):
                await worker.actor.handle_orders.remote(orders[start : start + ORDERS_PER_MESSAGE])
