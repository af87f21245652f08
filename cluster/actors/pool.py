"""The KV pool's process, and an engine's way to it. While the pool is dead, every read misses."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import ray
from ray.exceptions import RayError

from cluster.nodes import Actor
from rollouts.config import KvConfig
from rollouts.durable import remove
from rollouts.kv.external import TieredPool
from rollouts.kv.keys import Key


class PoolActor:
    def start(self, config: KvConfig, folder: Path) -> None:
        remove(folder)  # what a pool before this one left
        self._pool = TieredPool(config.host_bytes, config.disk_bytes, folder)

    def write(self, entries: Mapping[Key, bytes]) -> None:
        self._pool.write(entries)

    def read(self, keys: Sequence[Key]) -> list[bytes | None]:
        return self._pool.read(keys)

    def discard(self, keys: Sequence[Key]) -> None:
        self._pool.discard(keys)


class RemotePool:
    """Ray keeps one caller's calls in order, so only a read has to be waited for."""

    actor: Actor | None = None

    def write(self, entries: Mapping[Key, bytes]) -> None:
        if self.actor:
            with suppress(RayError):
                ray.get(self.actor.write.remote(entries))  # waited for, to bound what is in transit

    def read(self, keys: Sequence[Key]) -> list[bytes | None]:
        payloads: list[bytes | None] = [None] * len(keys)
        if self.actor:
            with suppress(RayError):
                payloads = ray.get(self.actor.read.remote(keys))
        return payloads

    def discard(self, keys: Sequence[Key]) -> None:
        if self.actor:
            self.actor.discard.remote(keys)
