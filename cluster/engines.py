"""The run's engines and their nodes' KV pools, as the driver sees them.

An engine that replaces a dead one counts as a new engine, with a new number. So does a server that
answers again after it was lost.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import count
from typing import Any
from uuid import uuid4

import ray
from ray.exceptions import RayError, RayTaskError

from cluster.actors.pool import PoolActor
from cluster.actors.weights import WeightsActor
from cluster.attached import AttachedServers
from cluster.context import Dispatch, DriverContext
from cluster.nodes import Actor, ActorSlot, this_node
from cluster.staging import Staging
from cluster.supervisor import PING_INTERVAL_S, first_of, unless_dead, until_death
from cluster.transfer import RemoteDir
from rollouts.base.errors import InputError, RunError
from rollouts.inference.protocol import EngineFacts
from rollouts.inference.servers.connect import API_KEY_VARIABLE, ServerSetup
from rollouts.inference.servers.http import ServerError
from rollouts.scheduler import events
from rollouts.scheduler.commands import LoadWeights
from rollouts.store.records import EngineRecord

REATTACH_INTERVAL_S = 2.0


class Engines:
    def __init__(
        self,
        context: DriverContext,
        dispatch: Dispatch,
        announce: Callable[[int, Actor], None],
        staging: Staging,
    ) -> None:
        """`announce` tells the episode workers of an engine, before any work can go to it."""
        self.live: dict[int, tuple[Actor, ActorSlot]] = {}
        self.facts: asyncio.Future[EngineFacts] = asyncio.get_running_loop().create_future()
        """The facts that the first engine to start reported."""
        self._pool_shares: dict[str, dict[str, float]] = {}  # by node, and then by tier
        self._context = context
        self._dispatch = dispatch
        self._announce = announce
        self._numbers = count(context.coordinator.scheduler.unused_engine())
        self._pools: dict[str, Actor] = {}
        self._staging, self._attached = staging, AttachedServers(context, staging)
        self._urls: dict[int, str] = {}
        self._have_loaded: set[int] = set()
        self._is_open = False
        self._server_setup = ServerSetup(
            context.config, uuid4().hex[:12], os.environ.get(API_KEY_VARIABLE)
        )
        self._last_seen_at = time.monotonic()

    @property
    def must_free_memory(self) -> bool:
        """Whether a colocated update is under way, perhaps from before the run was resumed."""
        is_colocated = self._context.config.schedule.placement == "colocated"
        return is_colocated and self._context.coordinator.scheduler.is_training

    @property
    def pool_shares(self) -> dict[str, float]:
        """How full each tier of the KV pool was when last asked, on its fullest node."""
        nodes = self._pool_shares.values()
        return {tier: max(each.get(tier, 0.0) for each in nodes) for own in nodes for tier in own}

    async def run_node(self, node: str) -> None:
        """Keeps what a node's engines share: a KV pool, and a copy of the weights."""
        context, slot, is_local = self._context, ActorSlot(node), node == this_node()
        hold, work = context.supervisor.hold, list[Awaitable[object]]([asyncio.Event().wait()])
        if context.config.engine.kind == "embedded":
            folder = context.run_dir.kv if is_local else None
            work.append(hold("KV pool", PoolActor, slot, self._run_pool, context.config.kv, folder))
        if not is_local:
            work.append(hold("weights holder", WeightsActor, slot, self._staging.run_node))
        await first_of(*work)

    def start_local_actors(self) -> None:
        """Starts a client for each server URL. They reserve nothing."""
        context, slot = self._context, ActorSlot(this_node())
        start, hold = context.supervisor.start, context.supervisor.hold
        for url in context.config.engine.urls:
            start(hold("engine", context.cast.engine, slot, partial(self.run_engine, url=url)))

    async def choose_source(self) -> None:
        """Finds out where attached servers can load versions from."""
        if self._context.config.engine.urls:
            actors = {url: self.live[number][0] for number, url in self._urls.items()}
            await self._attached.choose_source(actors)

    def open(self) -> list[events.EngineJoined]:
        """Returns the live engines. From now on, the scheduler is told of each join and loss."""
        self._is_open = True
        return [events.EngineJoined(n, e.share.takes_turns) for n, (_, e) in self.live.items()]

    async def run_engine(self, actor: Actor, slot: ActorSlot, url: str | None = None) -> None:
        try:
            self._check_context_limit(await self._start(actor, slot, url))
            await self._serve(actor, slot, url)
        except RayTaskError as error:
            if not isinstance(error.cause, ServerError):
                raise
            server = url or f"the server on node {slot.node:.8}"
            if not self._is_open:
                key = "engine.urls" if url else "engine.python, engine.options"
                raise InputError(f"{key}: {server}: {error.cause}") from error
            self._context.progress.say(f"{server} is lost: {error.cause}")
            ray.kill(actor)
            await until_death(actor)

    async def _start(self, actor: Actor, slot: ActorSlot, url: str | None) -> EngineFacts:
        """Retries a lost server while any other engine is live, and then for `cluster.wait_s`."""
        context, wait_s = self._context, self._context.config.cluster.wait_s
        model = context.transfer.model(slot, context.model)
        while slot.share.gpus and self._must_stand_by(slot):
            await asyncio.sleep(0.1)  # the trainer may be using the engine's GPU memory
        while True:
            cause: object = "its machine has left the Ray cluster"
            try:
                if not (url and self._attached.lacks_weights(url)):
                    facts: EngineFacts = await actor.start.remote(
                        model, self._server_setup, slot.share, url
                    )
                    return facts
            except RayTaskError as error:
                if not (url and self._is_open and isinstance(cause := error.cause, ServerError)):
                    raise
            if not self.live and time.monotonic() - self._last_seen_at > wait_s:
                raise RunError(
                    f"no server has answered for {wait_s:g} s ({url}: {cause}). "
                    "Start one and resume, with --set engine.urls if it has moved."
                )
            await asyncio.sleep(REATTACH_INTERVAL_S)

    def _must_stand_by(self, slot: ActorSlot) -> bool:
        return self._is_open and self.must_free_memory and slot.share.takes_turns

    def _check_context_limit(self, facts: EngineFacts) -> None:
        if not self.facts.done():
            self.facts.set_result(facts)
        wanted = self._context.config.sampling.max_context
        if facts.max_context(wanted, 0)[0] < self.facts.result().max_context(wanted, 0)[0]:
            one, other = (
                f"{e.capacity_setting} allows {e.capacity_tokens:,}"
                for e in (self.facts.result(), facts)
            )
            raise InputError(f"{one} tokens, and {other}. Set sampling.max_context to fit both.")

    async def _serve(self, actor: Actor, slot: ActorSlot, url: str | None) -> None:
        number = next(self._numbers)
        given = None
        while (pool := self._pools.get(slot.node)) not in (given, None):  # it may be replaced
            await actor.use_pool.remote(given := pool)
        if self._must_stand_by(slot):
            actor.pause.remote(True)
        self.live[number] = (actor, slot)
        self._urls |= {number: url} if url else {}
        self._announce(number, actor)
        try:
            self._submit(events.EngineJoined(number, slot.share.takes_turns))
            await actor.serve.remote()
        finally:
            del self.live[number]
            self._urls.pop(number, None)
            self._last_seen_at = time.monotonic()
            self._submit(events.EngineLost(number))

    async def _run_pool(self, actor: Actor, slot: ActorSlot) -> None:
        self._pools[slot.node] = actor
        try:
            here = [number for number, (_, own) in self.live.items() if own.node == slot.node]
            await self._ask(here, lambda _, engine, __: engine.use_pool.remote(actor))
            while True:  # until it dies
                usage = (await actor.usage.remote()).items()
                self._pool_shares[slot.node] = {tier: used / limit for tier, (used, limit) in usage}
                await asyncio.sleep(PING_INTERVAL_S)
        finally:
            del self._pools[slot.node]
            if not self._context.supervisor.is_stopping:
                self._pool_shares.pop(slot.node, None)

    async def host_pool_bytes(self) -> int:
        """The size of a pool's host tier, which is final once an engine has opened the pool."""
        for pool in list(self._pools.values()):
            with unless_dead(pool):
                return int((await pool.usage.remote()).get("host", (0, 0))[1])
        return 0

    def kill(self, number: int) -> None:
        if number in self.live:
            ray.kill(self.live[number][0])

    def drop_client(self, worker: int) -> None:
        for engine, _ in self.live.values():
            engine.drop_client.remote(worker)

    async def pause(self, free_memory: bool, only_shared: bool = False) -> None:
        """Only an engine that shares its device with the trainer frees memory."""
        shared = {number: slot.share.takes_turns for number, (_, slot) in self.live.items()}
        await self._ask(
            (number for number in shared if shared[number] or not only_shared),
            lambda number, actor, _: actor.pause.remote(free_memory and shared[number]),
        )

    async def leave(self) -> None:
        await self._ask(self.live, lambda _, actor, __: actor.leave.remote())

    async def load(self, loads: list[LoadWeights]) -> None:
        """Loads new weights into the engines. All of `loads` must name the same version."""
        context, began = self._context, time.monotonic()
        version, numbers = loads[0].version, [each.engine for each in loads]
        new = [each for each in numbers if each in self._urls and each not in self._have_loaded]
        if new and version and context.config.train.lora_rank:  # they may serve another run's base
            await self._load_all(new, 0)
        self._have_loaded.update(loaded := await self._load_all(numbers, version))
        context.coordinator.timings.loads += 1
        context.coordinator.timings.load_s += time.monotonic() - began
        self._submit(*(events.WeightsLoaded(number, version) for number in loaded))

    async def _load_all(self, numbers: list[int], version: int) -> list[int]:
        """Returns those that have not died."""
        places = {number: self._place(number) for number in numbers if number in self.live}
        await self._staging.stage(version, places.values())
        # Pause all first, or a trajectory that moves between engines could go back a version.
        await self._ask(places, lambda _, actor, __: actor.pause.remote(False))
        return [
            *await self._ask(
                places, lambda n, actor, slot: self._load(actor, slot, version, places[n])
            )
        ]

    def _place(self, number: int) -> str:
        """Where the engine's weights are staged."""
        return self._attached.hosts.get(self._urls.get(number, ""), self.live[number][1].node)

    async def _load(self, actor: Actor, slot: ActorSlot, version: int, place: str) -> None:
        if place == slot.node:
            weights = self._staging.weights(version, slot)
        elif folder := self._staging.folder(version, place):
            weights = RemoteDir(folder)
        else:
            raise RayError("the server's machine has no copy of the weights")
        try:
            await actor.load.remote(weights, version)
        except RayTaskError as error:
            if await self._staging.has_lost(weights, place):  # it may hold a part of them
                raise RayError("the node's copy of the weights is lost") from error
            raise

    async def measure(self) -> None:
        coordinator = self._context.coordinator
        measured = await self._ask(self.live, lambda number, actor, _: actor.measure.remote(number))
        for warning in (text for each in measured.values() for text in each.warnings):
            self._context.progress.warn(warning)
        records = [
            EngineRecord(
                engine=number,
                node=slot.node,
                threads=slot.share.threads,
                sampled_tokens=measured[number].report.sampled_tokens,
            )
            for number, (_, slot) in self.live.items()
            if number in measured
        ]
        coordinator.timings.engines = records or coordinator.timings.engines
        self._dispatch(coordinator.record_engines(list(measured.values())))

    async def _ask(
        self, numbers: Iterable[int], call: Callable[[int, Actor, ActorSlot], Any]
    ) -> dict[int, Any]:
        """Calls the engines concurrently. Returns the results by number, without any that died."""
        answers = {}

        async def ask(number: int, actor: Actor, slot: ActorSlot) -> None:
            with unless_dead(actor):
                answers[number] = await call(number, actor, slot)

        await asyncio.gather(*(ask(n, *self.live[n]) for n in numbers if n in self.live))
        return dict(sorted(answers.items()))

    def _submit(self, *new_events: events.Event) -> None:
        if self._is_open and not self._context.supervisor.is_stopping:
            self._dispatch(self._context.coordinator.submit(new_events))
