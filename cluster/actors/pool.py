"""A node's KV pool, and the engines' client for it. While the pool is dead, reads miss."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import ray
from ray.exceptions import RayError

from cluster.nodes import Actor
from cluster.supervisor import is_death
from rollouts.base.durable import remove
from rollouts.base.scratch import scratch_folder
from rollouts.config.schema import KvConfig
from rollouts.inference.kv.disk import Payload
from rollouts.inference.kv.external import Found, TieredPool
from rollouts.inference.kv.keys import Key
from rollouts.models.memory_plan import default_host_pool_bytes

T = TypeVar("T")


class PoolActor(TieredPool):
    def __init__(self, config: KvConfig, folder: Path | None) -> None:
        """Without a `folder`, on a node that lacks the run directory, it spills to `TMPDIR`."""
        self._resources = ExitStack()
        folder = folder or self._resources.enter_context(scratch_folder()) / "kv"
        remove(folder)  # files left by a previous pool
        host_bytes = default_host_pool_bytes() if config.host_bytes is None else config.host_bytes
        super().__init__(host_bytes, config.disk_bytes, folder)
        self._disk_bytes = config.disk_bytes

    def usage(self) -> dict[str, tuple[int, int]]:
        """Returns (used bytes, limit) for each tier whose limit is not zero."""
        tiers = {
            "host": (self.host_used_bytes, self.host_bytes),
            "disk": (self.disk.used_bytes, self._disk_bytes),
        }
        return {tier: sizes for tier, sizes in tiers.items() if sizes[1]}


class RemotePool:
    def __init__(self, actor: Actor) -> None:
        self._actor = actor

    def open(self, block_bytes: int, most_bytes: int) -> Path | None:
        return self._call("open", block_bytes, most_bytes, if_dead=None)

    def holds(self, keys: Sequence[Key]) -> dict[Key, bool]:
        return self._call("holds", keys, if_dead={})

    def read(self, keys: Sequence[Key], borrower: int | None) -> list[Found]:
        return self._call("read", keys, borrower, if_dead=[None] * len(keys))

    def write(self, entries: Mapping[Key, Payload]) -> None:
        self._call("write", entries, if_dead=None)

    def reserve(self, count: int, borrower: int, spills: bool) -> list[int]:
        return self._call("reserve", count, borrower, spills, if_dead=[])

    def give_back(self, slots: Sequence[int], filled: Mapping[Key, int], borrower: int) -> None:
        if filled:  # wait for it, since another engine may be about to read these blocks
            self._call("give_back", slots, filled, borrower, if_dead=None)
        else:
            self._actor.give_back.remote(slots, filled, borrower)

    def discard(self, keys: Sequence[Key]) -> None:
        self._actor.discard.remote(keys)  # Ray keeps one caller's calls in order

    def _call(self, method: str, *arguments: object, if_dead: T) -> T:
        try:
            answer: T = ray.get(getattr(self._actor, method).remote(*arguments))
        except RayError as error:
            if not is_death(error):
                raise
            return if_dead
        return answer
