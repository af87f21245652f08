"""Asks Ray which nodes there are, reserves room on them, and starts actors there."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any, NamedTuple

import psutil
import ray
from ray._private.state import available_resources_per_node
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from cluster.placement import Node, NodePlan, Share
from rollouts.base.errors import RunError
from rollouts.base.tether import NO_GPUS

_NODE_DIED = "Ray has died on this node, which holds the run."

RESERVE_TIMEOUT_S = 15.0

Actor = Any
"""A Ray actor handle. Its methods are made at run time, so they have no types."""


class ActorSlot(NamedTuple):
    """Where an actor runs. Outside a placement group, it has one thread and reserves nothing."""

    node: str
    share: Share = Share()
    group: PlacementGroup | None = None
    gpu_ids: tuple[str, ...] = ()
    """CUDA's names for the GPUs that `group` reserves."""


def this_node() -> str:
    """The id of the caller's node. The driver's node is the one with the run's directory."""
    return str(ray.get_runtime_context().get_node_id())


def put(value: object) -> Any:
    """`ray.put`, which would end this process without a word if its node's Ray had died."""
    if (raylet := _raylet(this_node())) and not _is_alive(raylet):
        raise RunError(_NODE_DIED)
    return ray.put(value)


@cache
def _raylet(node: str) -> psutil.Process | None:
    """None if it cannot be seen, as from another container."""
    processes = psutil.process_iter(["cmdline"])
    return next((e for e in processes if f"--node_id={node}" in (e.info["cmdline"] or ())), None)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def has_had_gpus() -> bool:
    """Counts dead nodes too, so that a model waits for a new GPU instead of moving to a CPU."""
    return any(each["Resources"].get("GPU") for each in ray.nodes())


def usable_nodes(known: dict[str, Node]) -> dict[str, Node]:
    """Returns the `known` nodes that are still alive, followed by new ones with free resources."""
    driver_node, free = this_node(), available_resources_per_node()
    alive = {each["NodeID"]: each["Resources"] for each in ray.nodes() if each["Alive"]}
    if driver_node not in alive:
        raise RunError(_NODE_DIED)
    nodes = {name: node for name, node in known.items() if name in alive}
    for name in sorted(alive.keys() - known.keys(), key=lambda name: (name != driver_node, name)):
        cpus, gpus = (int(free.get(name, {}).get(kind, 0)) for kind in ("CPU", "GPU"))
        if name == driver_node and hasattr(os, "sched_getaffinity"):
            cpus = min(cpus, len(os.sched_getaffinity(0)))
        if cpus and (gpus or not alive[name].get("GPU")):
            nodes[name] = Node(name, cpus, gpus)
    return nodes


@asynccontextmanager
async def reservation(node: str, plan: NodePlan) -> AsyncIterator[PlacementGroup | None]:
    """Yields a placement group on the node, or None if its resources were taken in the meantime."""
    bundle = {"CPU": float(plan.cpus)} | ({"GPU": float(plan.gpus)} if plan.gpus else {})
    group = placement_group([bundle], bundle_label_selector=[{"ray.io/node-id": node}])
    try:
        deadline = time.monotonic() + RESERVE_TIMEOUT_S
        while placement_group_table(group)["state"] != "CREATED" and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        yield group if time.monotonic() < deadline else None
    finally:
        remove_placement_group(group)


async def reserved_gpu_ids(group: PlacementGroup, gpus: int) -> tuple[str, ...]:
    """Actors are shown their GPUs by these names: Ray cannot give one a part of each of several."""
    if not gpus:
        return ()
    ask: Any = ray.remote(lambda: [str(each) for each in ray.get_gpu_ids()])
    within = PlacementGroupSchedulingStrategy(group, 0)
    ids = await ask.options(num_cpus=0, num_gpus=gpus, scheduling_strategy=within).remote()
    return tuple(sorted(ids))


def spawn(kind: type, slot: ActorSlot, *arguments: object, **options: object) -> Actor:
    """Starts an actor. It gets a thread count but no CPUs, as actors that alternate share cores."""
    variables = {
        "OMP_NUM_THREADS": str(slot.share.threads),
        "TOKENIZERS_PARALLELISM": "false",
        # The engine blocks on the KV pool in a separate thread, which Ray mistakes for its loop.
        "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    }
    variables |= dict.fromkeys(NO_GPUS, ",".join(slot.gpu_ids[each] for each in slot.share.gpus))
    if malloc := getattr(kind, "MALLOC", None):
        variables["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{each}" for each in malloc)
    strategy = (
        PlacementGroupSchedulingStrategy(slot.group, 0)
        if slot.group
        else NodeAffinitySchedulingStrategy(slot.node, soft=False)
    )
    actor_class: Any = ray.remote(kind)
    return actor_class.options(
        num_cpus=0,
        scheduling_strategy=strategy,
        runtime_env={"env_vars": variables},
        **options,
    ).remote(*arguments)
