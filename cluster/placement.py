"""Which nodes the engines and the trainer run on, and with how many threads and GPUs.

Threads follow the config, and never pass `MAX_DEFAULT_THREADS` unless it says so. The engines and
the trainer of a node each have all its cores where they take turns, and half where they overlap.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
from math import ceil, floor
from typing import NamedTuple

from rollouts.config.schema import Config
from rollouts.models.memory_plan import DeviceUsers
from rollouts.scheduler.policies import choose_policy

MAX_DEFAULT_THREADS = 16
"""Past this, the threads of one small matrix product mostly wait for each other."""
CORES_PER_EPISODE_WORKER = 8
MAX_EPISODE_WORKERS = 4


class Node(NamedTuple):
    """A Ray node, with the CPUs and GPUs that were free when the run first saw it."""

    id: str
    cpus: int
    gpus: int


class Share(NamedTuple):
    threads: int = 1
    gpus: float = 0.0
    bundle: int = 0
    sleeps: bool = False
    """Whether this is a server on a GPU that the trainer uses too."""


class NodePlan(NamedTuple):
    """The engines and trainer ranks of one node, and what its placement group reserves."""

    engines: tuple[Share, ...]
    trainers: tuple[Share, ...]
    cpus: int
    gpus: int

    @property
    def bundles(self) -> int:
        """The number of bundles: one per GPU where it matters which GPU each rank gets."""
        return 1 + max((each.bundle for each in (*self.engines, *self.trainers)), default=0)

    def device_users(self, share: Share, is_engine: bool) -> DeviceUsers:
        """Who shares an actor's device. Any engine may get a rank's GPU, so each plans for that."""
        if not share.gpus:
            return DeviceUsers(len(self.engines), len(self.trainers))
        if share.gpus >= 1:
            return DeviceUsers(int(is_engine), int(not is_engine))
        return DeviceUsers(
            int(1 / self.engines[0].gpus), any(0 < e.gpus < 1 for e in self.trainers)
        )


def lay_out(config: Config, nodes: Sequence[Node], needs_gpus: bool) -> dict[str, NodePlan]:
    """`nodes` are in order of arrival, so the trainer stays where it is while its nodes live."""
    hosts = [node for node in nodes if node.gpus or not needs_gpus]
    slots = [node for node in hosts for _ in range(node.gpus or node.cpus)]
    if not hosts or len(slots) < config.trainer_ranks:
        return {}
    ranks = Counter(slots[: config.trainer_ranks])
    count, size = config.engine.count, config.engine.gpus
    if config.engine.urls:
        return {node.id: _plan(config, node, 0, ranks[node], True) for node in ranks or hosts[:1]}
    is_apart = config.schedule.placement == "disaggregated"
    # An actor with several GPUs cannot share any of them under Ray.
    exclusive = size > 1 or (is_apart and needs_gpus and len(slots) >= ranks.total() + (count or 1))
    room = {node: (max(1, node.gpus) - exclusive * ranks[node]) // size for node in hosts}
    if config.engine.kind != "embedded" and needs_gpus and sum(room.values()) < (count or 1):
        return {}
    order = sorted(hosts, key=lambda node: is_apart and node in ranks)
    places = [node for turn in range(max(room.values())) for node in order if turn < room[node]]
    if not places:
        return {}
    engines = Counter(islice(cycle(places), count or len(places)))
    return {
        node.id: _plan(config, node, engines[node], ranks[node], exclusive)
        for node in hosts
        if engines[node] or ranks[node]
    }


def episode_workers(node: Node) -> int:
    return min(MAX_EPISODE_WORKERS, max(1, node.cpus // CORES_PER_EPISODE_WORKER))


def _plan(config: Config, node: Node, engines: int, ranks: int, exclusive: bool) -> NodePlan:
    """`exclusive` says whether the trainer's ranks have GPUs to themselves."""
    overlap = ranks and engines and choose_policy(config.schedule).samples_while_training()
    cores_per_role = node.cpus // 2 if overlap else node.cpus
    engine_threads = config.engine.threads or _threads(cores_per_role // max(1, engines))
    rank_threads = config.train.threads or _threads(cores_per_role // max(1, ranks))
    own_gpus = min(ranks, node.gpus) if exclusive or not engines else 0
    gpus, engine_gpus = min(engines, node.gpus - own_gpus), 0.0
    shares_with_user = config.train.kind == "own" and config.schedule.placement == "colocated"
    if gpus and config.engine.gpus > 1:
        gpus, engine_gpus = engines * config.engine.gpus, config.engine.gpus
    elif gpus:
        # Ray packs fractions, so each is large enough that the engines spread over all GPUs.
        parts = ceil(engines / gpus) + (0.5 if shares_with_user or (ranks and not own_gpus) else 0)
        engine_gpus = floor(1000 / parts) / 1000
    rank_gpus, bundles = 1.0 if own_gpus else engine_gpus / 2, 1
    may_sleep = config.engine.kind != "embedded" and 0 < engine_gpus < 1
    if gpus and (ranks > 1 or (ranks and may_sleep)) and not own_gpus:
        gpus = bundles = max(gpus, ranks)
    # Ranks take the first bundles. A user's own trainer may be on any GPU.
    shared_bundles = bundles if shares_with_user else 0 if own_gpus else ranks
    threads = (engines * engine_threads, ranks * rank_threads)
    return NodePlan(
        engines=tuple(
            Share(engine_threads, engine_gpus, bundle, may_sleep and bundle < shared_bundles)
            for bundle in (n % bundles for n in range(engines))
        ),
        trainers=tuple(Share(rank_threads, rank_gpus, n % bundles) for n in range(ranks)),
        cpus=min(node.cpus, max(1, sum(threads) if overlap else max(threads))),
        gpus=gpus + own_gpus,
    )


def _threads(cores: int) -> int:
    return min(MAX_DEFAULT_THREADS, max(1, cores))
