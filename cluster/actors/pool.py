"""The KV pool's process, and an engine's way to it. While the pool is dead, every read misses."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import ray
from ray.exceptions import RayError

from cluster.nodes import Actor
from rollouts.config import KvConfig
from rollouts.durable import remove
from rollouts.kv.external import Payload, TieredPool
from rollouts.kv.keys import Key

T = TypeVar("T")


class PoolActor:
    def start(self, config: KvConfig, folder: Path) -> None:
        remove(folder)  # what a pool before this one left
        self._pool = TieredPool(config.host_bytes, config.disk_bytes, folder)
        self._limits = {"host": config.host_bytes, "disk": config.disk_bytes}

    def shares(self) -> dict[str, float]:
        """How full each tier is, of those that it has."""
        used = {"host": self._pool.host_used_bytes, "disk": self._pool.disk.used_bytes}
        return {tier: used[tier] / limit for tier, limit in self._limits.items() if limit}

    def write(self, entries: Mapping[Key, Payload]) -> None:
        self._pool.write(entries)

    def holds(self, keys: Sequence[Key]) -> list[bool]:
        return self._pool.holds(keys)

    def read(self, keys: Sequence[Key]) -> list[Payload | None]:
        return self._pool.read(keys)

    def discard(self, keys: Sequence[Key]) -> None:
        self._pool.discard(keys)


class RemotePool:
    actor: Actor | None = None

    def write(self, entries: Mapping[Key, Payload]) -> None:
        self._ask("write", entries, otherwise=None)

    def holds(self, keys: Sequence[Key]) -> list[bool]:
        return self._ask("holds", keys, otherwise=[False] * len(keys))

    def read(self, keys: Sequence[Key]) -> list[Payload | None]:
        return self._ask("read", keys, otherwise=[None] * len(keys))

    def discard(self, keys: Sequence[Key]) -> None:
        if self.actor:  # Ray keeps one caller's calls in order, so it need not be waited for
            self.actor.discard.remote(keys)

    def _ask(self, method: str, argument: object, otherwise: T) -> T:
        if self.actor:
            with suppress(RayError):
                answer: T = ray.get(getattr(self.actor, method).remote(argument))
                return answer
        return otherwise
