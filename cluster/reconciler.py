"""Keeps actors on every node that the run can use, as nodes come and go."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ray.exceptions import RayError

from cluster.context import DriverContext
from cluster.nodes import (
    Actor,
    ActorSlot,
    has_had_gpus,
    reservation,
    reserved_gpu_ids,
    usable_nodes,
)
from cluster.placement import Node, NodePlan, episode_workers, lay_out
from cluster.supervisor import cancel, first_of
from rollouts.base.errors import RunError

POLL_INTERVAL_S = 1.0

Work = Callable[[Actor, ActorSlot], Awaitable[None]]


class NodeReconciler:
    def __init__(
        self,
        context: DriverContext,
        engine: Work,
        trainer: Work,
        episodes: Work,
        engine_node: Callable[[str], Awaitable[None]],
    ) -> None:
        """`engine_node` runs for each node for as long as that has engines."""
        self._context, self._engine_node = context, engine_node
        self._engine, self._trainer, self._episodes = engine, trainer, episodes
        self._nodes: dict[str, Node] = {}
        self._workers: dict[Node, asyncio.Task[None]] = {}
        self._plans: dict[tuple[str, NodePlan], asyncio.Task[None]] = {}

    def size(self) -> tuple[int, int]:
        """How many engines and how many episode workers the current nodes should run."""
        servers = len(self._context.config.engine.urls)
        engines = servers + sum(len(plan.engines) for _, plan in self._plans)
        return engines, sum(map(episode_workers, self._workers))

    async def run(self) -> None:
        wait_s, progress = self._context.config.cluster.wait_s, self._context.progress
        seen_at = time.monotonic()
        while True:
            self._nodes = usable_nodes(self._nodes)
            await self._reconcile(list(self._nodes.values()))
            if self._plans:
                seen_at = time.monotonic()
            elif time.monotonic() - seen_at > wait_s:
                raise RunError(
                    f"no node of the cluster has had {self._needs()} for {wait_s:g} s. "
                    "Add a node, or raise cluster.wait_s."
                )
            elif time.monotonic() - seen_at > 3 * POLL_INTERVAL_S:
                progress.activity = f"waiting up to {wait_s:g} s for a node with {self._needs()}"
                progress.warn(progress.activity)
            await asyncio.sleep(POLL_INTERVAL_S)

    def _needs(self) -> str:
        engine = self._context.config.engine
        if engine.gpus > 1:
            return f"{engine.gpus} free GPUs for each server (engine.gpus), and one for each rank"
        if (ranks := self._context.config.trainer_ranks) > 1:
            return f"room for the last of {ranks} ranks (train.ranks), at a GPU or a core each"
        return "a free CPU (and GPU, if any has had one)"

    async def _reconcile(self, nodes: list[Node]) -> None:
        start, say = self._context.supervisor.start, self._context.progress.say
        plans = lay_out(self._context.config, nodes, has_had_gpus()).items()
        for node in self._workers.keys() - nodes:
            say(f"node {node.id:.8} has gone, and its work goes on where there is room")
            await cancel(self._workers.pop(node))
        for node_plan, task in list(self._plans.items()):
            if task.done() or node_plan not in plans:
                await cancel(self._plans.pop(node_plan))
        for node in nodes:
            if node not in self._workers:
                if self._workers or len(nodes) > 1:
                    say(f"node {node.id:.8} joins, with {node.cpus} CPUs and {node.gpus} GPUs")
                self._workers[node] = start(self._keep_workers(node))
        for node_plan in plans - self._plans.keys():
            self._plans[node_plan] = start(self._keep_models(*node_plan))

    async def _keep_workers(self, node: Node) -> None:
        hold, kind = self._context.supervisor.hold, self._context.cast.episodes
        slots = [ActorSlot(node.id)] * episode_workers(node)
        await first_of(*(hold("episode worker", kind, slot, self._episodes) for slot in slots))

    async def _keep_models(self, node: str, plan: NodePlan) -> None:
        hold, cast = self._context.supervisor.hold, self._context.cast
        async with reservation(node, plan) as group:
            ids = None
            with suppress(RayError):  # the node may die meanwhile
                ids = await reserved_gpu_ids(group, plan.gpus) if group else None
            if ids is None:
                self._nodes.pop(node, None)  # so that the next poll rereads its free resources
                return
            engines = [ActorSlot(node, each, group, ids) for each in plan.engines]
            trainers = [ActorSlot(node, each, group, ids) for each in plan.trainers]
            await first_of(
                *([self._engine_node(node)] if engines else []),
                *(hold("engine", cast.engine, slot, self._engine) for slot in engines),
                *(hold("trainer", cast.trainer, slot, self._trainer) for slot in trainers),
                asyncio.Event().wait(),  # external servers and a user's trainer have no slot here
            )
