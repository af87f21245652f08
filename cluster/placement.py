"""Which nodes the engines and the trainer run on, and with how many threads and GPUs.

Threads follow the config, and never pass `MAX_DEFAULT_THREADS` unless it says so. The engines and
the trainer of a node each have all its cores where they take turns, and half where they overlap.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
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
    gpus: tuple[int, ...] = ()
    """Its GPUs, by their place among those that the node's plan reserves."""
    users: DeviceUsers = DeviceUsers(engines=0, ranks=0)
    """Who has the memory of its fullest GPU, or of a node without one. It counts itself."""
    takes_turns: bool = True
    """Whether a colocated trainer may need this engine's device."""

    @property
    def memory_fraction(self) -> float:
        """A server's part of each of its GPUs. Beside a trainer it has twice the trainer's."""
        return 0.0 if not self.gpus else 2 / 3 if self.takes_turns else 1.0


class NodePlan(NamedTuple):
    """The engines and trainer ranks of one node, and what its placement group reserves."""

    engines: tuple[Share, ...]
    trainers: tuple[Share, ...]
    cpus: int
    gpus: int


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
    beside_ranks = sum((node.gpus - ranks[node]) // size for node in hosts if node.gpus)
    exclusive = is_apart and beside_ranks >= (count or 1)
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
    size, own_gpus = config.engine.gpus, min(ranks, node.gpus)
    # Ranks take the first GPUs. A wide server leaves them any that it cannot use anyway.
    first = own_gpus if exclusive else min(own_gpus, node.gpus - engines * size) * (size > 1)
    usable = range(first, min(node.gpus, first + engines * size))
    places = islice(cycle(usable), engines * size)
    engine_gpus = [tuple(islice(places, size)) for _ in range(engines)]
    sampling = Counter(gpu for each in engine_gpus for gpu in each)
    # A user's own trainer may be on any GPU.
    anywhere = config.train.kind == "own" and config.schedule.placement == "colocated"

    def share(threads: int, gpus: tuple[int, ...]) -> Share:
        users = DeviceUsers(sampling[gpus[0]], int(gpus[0] < ranks)) if gpus else None
        users = users or DeviceUsers(engines, ranks)
        return Share(threads, gpus, users, anywhere or bool(users.ranks))

    threads = (engines * engine_threads, ranks * rank_threads)
    return NodePlan(
        engines=tuple(share(engine_threads, gpus) for gpus in engine_gpus),
        trainers=tuple(share(rank_threads, (n,) if node.gpus else ()) for n in range(ranks)),
        cpus=min(node.cpus, max(1, sum(threads) if overlap else max(threads))),
        gpus=max(own_gpus, usable.stop),
    )


def _threads(cores: int) -> int:
    return min(MAX_DEFAULT_THREADS, max(1, cores))
