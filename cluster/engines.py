"""The run's engines and their KV pool, as the driver sees them.

An engine that takes a dead one's seat is a new engine, with a new number.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import ray

from cluster.actors.engine import EngineFacts
from cluster.context import Context, Dispatch
from cluster.nodes import Actor, Seat
from cluster.supervisor import unless_dead, until_death
from rollouts.scheduler import events
from rollouts.scheduler.commands import LoadWeights
from rollouts.store.records import EngineRecord


class Engines:
    def __init__(
        self, context: Context, dispatch: Dispatch, announce: Callable[[int, Actor], None]
    ) -> None:
        """`announce` tells the episode workers of an engine, before any work can go to it."""
        self.live: dict[int, tuple[Actor, Seat]] = {}
        self.facts: asyncio.Future[EngineFacts] = asyncio.get_running_loop().create_future()
        """Of the first to start."""
        self._context = context
        self._dispatch = dispatch
        self._announce = announce
        self._numbers = count(context.coordinator.scheduler.unused_engine())
        self._pool: Actor | None = None
        self._is_open = False

    def open(self) -> list[int]:
        """Those there now. From here on, the scheduler hears of each that comes or goes."""
        self._is_open = True
        return list(self.live)

    async def run_engine(self, actor: Actor, seat: Seat) -> None:
        context = self._context
        model = context.courier.model(seat, context.model)
        facts = await actor.start.remote(model, context.config, seat.share.threads)
        if not self.facts.done():
            self.facts.set_result(facts)
        number = next(self._numbers)
        actor.use_pool.remote(self._pool)
        self.live[number] = (actor, seat)
        self._announce(number, actor)
        try:
            self._tell(events.EngineJoined(number))
            await actor.serve.remote()
        finally:
            del self.live[number]
            self._tell(events.EngineLost(number))

    async def run_pool(self, actor: Actor, seat: Seat) -> None:
        await actor.start.remote(self._context.config.kv, self._context.run_dir.kv)
        self._pool = actor
        for engine, _ in self.live.values():
            engine.use_pool.remote(actor)
        await until_death(actor)

    def retire(self, number: int) -> None:
        if number in self.live:
            ray.kill(self.live[number][0])

    def drop_client(self, worker: int) -> None:
        for engine, _ in self.live.values():
            engine.drop_client.remote(worker)

    async def pause(self, free_memory: bool) -> None:
        await self._ask(self.live, lambda _, actor, __: actor.pause.remote(free_memory))

    async def load(self, loads: list[LoadWeights]) -> None:
        """They are all of one version."""
        context, began = self._context, time.monotonic()
        version, numbers = loads[0].version, [each.engine for each in loads]
        folder, model = context.run_dir.checkpoint(version), context.courier.model
        # All stop first, or a trajectory on its way between two could meet the older weights last.
        await self._ask(numbers, lambda _, actor, __: actor.pause.remote(False))
        loaded = await self._ask(
            numbers, lambda _, actor, seat: actor.load.remote(model(seat, folder), version)
        )
        context.coordinator.timings.loads += 1
        context.coordinator.timings.load_s += time.monotonic() - began
        self._tell(*(events.WeightsLoaded(number, version) for number in loaded))

    async def measure(self) -> None:
        coordinator = self._context.coordinator
        measured = await self._ask(self.live, lambda number, actor, _: actor.measure.remote(number))
        records = [
            EngineRecord(
                engine=number,
                node=seat.node,
                threads=seat.share.threads,
                sampled_tokens=measured[number].report.sampled_tokens,
            )
            for number, (_, seat) in self.live.items()
            if number in measured
        ]
        coordinator.timings.engines = records or coordinator.timings.engines
        self._dispatch(coordinator.record_engines(list(measured.values())))

    async def _ask(
        self, numbers: Iterable[int], call: Callable[[int, Actor, Seat], Any]
    ) -> dict[int, Any]:
        """The answers of those that live to give one."""
        answers = {}

        async def ask(number: int, actor: Actor, seat: Seat) -> None:
            with unless_dead(actor):
                answers[number] = await call(number, actor, seat)

        await asyncio.gather(*(ask(n, *self.live[n]) for n in numbers if n in self.live))
        return dict(sorted(answers.items()))

    def _tell(self, *news: events.Event) -> None:
        if self._is_open and not self._context.supervisor.is_stopping:
            self._dispatch(self._context.coordinator.submit(news))
