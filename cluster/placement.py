"""Which nodes the engines and the trainer run on, and with how many threads and GPUs.

Threads follow the config, and never pass `MAX_DEFAULT_THREADS` unless it says so. The engines and
the trainer of a node each have all its cores where they take turns, and half where they overlap.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
from math import ceil, floor
from typing import NamedTuple

from rollouts.config import Config
from rollouts.scheduler.policies import choose_policy

MAX_DEFAULT_THREADS = 16
"""Past this, the threads of one small matrix product mostly wait for each other."""
CORES_PER_EPISODE_WORKER = 8
MAX_EPISODE_WORKERS = 4


class Node(NamedTuple):
    """With what was free on it as the run first saw it."""

    id: str
    cpus: int
    gpus: int


class Share(NamedTuple):
    threads: int = 1
    gpus: float = 0.0


class Site(NamedTuple):
    """The models of one node, and what a placement group reserves for them."""

    engines: tuple[Share, ...]
    trainer: Share | None
    cpus: int
    gpus: int


def lay_out(config: Config, nodes: Sequence[Node], needs_gpus: bool) -> dict[str, Site]:
    """`nodes` are in order of arrival, so the trainer stays where it is while that node lives."""
    hosts = [node for node in nodes if node.gpus or not needs_gpus]
    if not hosts:
        return {}
    first, count, size = hosts[0], config.engine.count, config.engine.gpus
    if config.engine.urls:
        return {first.id: _site(config, first, 0, trains=True, has_own_gpu=first.gpus > 0)}
    is_apart = config.schedule.placement == "disaggregated"
    # Ray shares no GPU of an actor that has several.
    has_own_gpu = size > 1 or (is_apart and sum(node.gpus for node in hosts) > (count or 1))
    room = {node: (max(1, node.gpus) - (has_own_gpu and node is first)) // size for node in hosts}
    if config.engine.kind != "embedded" and needs_gpus and sum(room.values()) < (count or 1):
        return {}
    order = [*hosts[1:], first] if is_apart else hosts
    places = [node for turn in range(max(room.values())) for node in order if turn < room[node]]
    if not places:
        return {}
    engines = Counter(islice(cycle(places), count or len(places)))
    return {
        node.id: _site(config, node, engines[node], node is first, has_own_gpu and node is first)
        for node in hosts
        if engines[node] or node is first
    }


def episode_workers(node: Node) -> int:
    return min(MAX_EPISODE_WORKERS, max(1, node.cpus // CORES_PER_EPISODE_WORKER))


def _site(config: Config, node: Node, engines: int, trains: bool, has_own_gpu: bool) -> Site:
    overlap = trains and engines and choose_policy(config.schedule).samples_while_training()
    side = node.cpus // 2 if overlap else node.cpus
    engine_threads = config.engine.threads or _threads(side // max(1, engines))
    trainer_threads = config.train.threads or _threads(side)
    gpus, engine_gpus = min(engines, node.gpus - has_own_gpu), 0.0
    if gpus and config.engine.gpus > 1:
        gpus, engine_gpus = engines * config.engine.gpus, config.engine.gpus
    elif gpus:
        # Ray packs fractions, so each is large enough that the engines spread over all GPUs.
        parts = ceil(engines / gpus) + (0.5 if trains and not has_own_gpu else 0)
        engine_gpus = floor(1000 / parts) / 1000
    threads = (engines * engine_threads, trains * trainer_threads)
    return Site(
        engines=(Share(engine_threads, engine_gpus),) * engines,
        trainer=Share(trainer_threads, 1.0 if has_own_gpu else engine_gpus / 2) if trains else None,
        cpus=min(node.cpus, sum(threads) if overlap else max(threads)),
        gpus=gpus + has_own_gpu,
    )


def _threads(cores: int) -> int:
    return min(MAX_DEFAULT_THREADS, max(1, cores))
