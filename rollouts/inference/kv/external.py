"""KV outside the engines: shared memory first, then disk, each within its byte limit.

It is a cache. An entry that is evicted, missing or damaged reads as None, never as wrong bytes.
An engine borrows slots of the pool's memory, and copies to and from them itself. Where it cannot
map that memory, it sends and receives the bytes.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import psutil

from rollouts.base.errors import InputError
from rollouts.base.shared_memory import SharedMemory, map_file
from rollouts.inference.kv.disk import DiskTier, Payload
from rollouts.inference.kv.keys import Key

Found = int | Payload | None
"""The result of reading a key: a borrowed slot's index, the block's bytes, or None for a miss."""


class ExternalKv(Protocol):
    """The KV pool's interface. A borrower is a pid, whose slots stay until returned or it dies."""

    def open(self, block_bytes: int, most_bytes: int) -> Path | None:
        """Each engine calls this first. Returns the shared memory's path, if it can map it."""

    def holds(self, keys: Sequence[Key]) -> dict[Key, bool]:
        """Map each of `keys` that the pool has to whether it is in memory, not only on disk."""

    def read(self, keys: Sequence[Key], borrower: int | None) -> list[Found]: ...

    def write(self, entries: Mapping[Key, Payload]) -> None: ...

    def reserve(self, count: int, borrower: int, spills: bool) -> list[int]:
        """Borrow up to `count` slots to fill. With `spills`, evicted entries go to disk."""

    def give_back(self, slots: Sequence[int], filled: Mapping[Key, int], borrower: int) -> None:
        """Return borrowed slots. `filled` maps each newly written key to its slot."""

    def discard(self, keys: Sequence[Key]) -> None: ...


class TieredPool:
    def __init__(self, host_bytes: int, disk_bytes: int, folder: Path) -> None:
        self.host_bytes = host_bytes
        self.disk = DiskTier(disk_bytes, folder)
        self._block_bytes = self._never_used = 0
        self._shared: SharedMemory | None = None
        self._memory: Payload = np.empty((0, 0), np.uint8)
        self._entries: OrderedDict[Key, int] = OrderedDict()  # least recently used first
        self._holders: Counter[int] = Counter()  # references to a slot: its entry and loans
        self._loans: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._free: list[int] = []

    @property
    def host_used_bytes(self) -> int:
        return len(self._entries) * self._block_bytes

    def open(self, block_bytes: int, most_bytes: int) -> Path | None:
        if not self._block_bytes:
            self._block_bytes, self.host_bytes = block_bytes, min(self.host_bytes, most_bytes)
            if slots := self.host_bytes // block_bytes:
                self._shared = SharedMemory(slots * block_bytes)
                memory = np.frombuffer(map_file(self._shared.path), np.uint8)
                self._memory = memory.reshape(slots, block_bytes)
        if block_bytes != self._block_bytes:
            raise InputError("the engines' KV differs in size. Set engine.dtype.")
        return self._shared.path if self._shared else None

    def holds(self, keys: Sequence[Key]) -> dict[Key, bool]:
        entries = self._entries
        return {key: key in entries for key in keys if key in entries or key in self.disk}

    def read(self, keys: Sequence[Key], borrower: int | None) -> list[Found]:
        for key in reversed(keys):  # so that a prefix's end is evicted before its start
            if key in self._entries:
                self._entries.move_to_end(key)
        self.disk.read_ahead(keys)
        return [self._read(key, borrower) for key in keys]

    def write(self, entries: Mapping[Key, Payload]) -> None:
        self.discard(list(entries))
        for key, payload in entries.items():
            if (slot := self._take(spills=True)) is None:
                self.disk.write(key, payload)
            else:
                self._memory[slot], self._entries[key] = payload, slot

    def reserve(self, count: int, borrower: int, spills: bool) -> list[int]:
        for dead in [each for each in self._loans if not psutil.pid_exists(each)]:
            for slot in self._loans.pop(dead).elements():
                self._release(slot)
        slots: list[int] = []
        while len(slots) < count and (taken := self._take(spills)) is not None:
            slots.append(taken)
            self._loans[borrower][taken] += 1
        return slots

    def give_back(self, slots: Sequence[int], filled: Mapping[Key, int], borrower: int) -> None:
        self.discard(list(filled))
        self._entries.update(filled)
        self._holders.update(filled.values())
        self._loans[borrower] -= Counter(slots)
        for slot in slots:
            self._release(slot)

    def discard(self, keys: Sequence[Key]) -> None:
        for key in keys:
            if key in self._entries:
                self._release(self._entries.pop(key))
            self.disk.discard(key)

    def _read(self, key: Key, borrower: int | None) -> Found:
        if (slot := self._entries.get(key)) is None:
            return self.disk.read(key)
        if borrower is None:
            payload: Payload = self._memory[slot].copy()
            return payload
        self._holders[slot] += 1
        self._loans[borrower][slot] += 1
        return slot

    def _take(self, spills: bool) -> int | None:
        """Allocate a slot, evicting the LRU entry if needed. None if all slots are borrowed."""
        if not self._free and self._never_used < len(self._memory):
            self._free.append(self._never_used)
            self._never_used += 1
        if not self._free:
            unlent = (key for key, slot in self._entries.items() if self._holders[slot] == 1)
            if (oldest := next(unlent, None)) is None:
                return None
            if spills:
                self.disk.write(oldest, self._memory[self._entries[oldest]])
            self._release(self._entries.pop(oldest))
        self._holders[self._free[-1]] = 1
        return self._free.pop()

    def _release(self, slot: int) -> None:
        self._holders[slot] -= 1
        if not self._holders[slot]:
            del self._holders[slot]
            self._free.append(slot)
