"""KV outside the engine: host memory first, then disk, each within its byte limit.

It is a cache. An entry that is evicted, missing or damaged reads as None, never as wrong bytes.
"""

import os
import zlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rollouts.kv.keys import Key

Payload = NDArray[np.uint8]
"""One block. Unlike bytes, an array crosses between processes without being pickled."""


class ExternalKv(Protocol):
    def write(self, entries: Mapping[Key, Payload]) -> None: ...

    def holds(self, keys: Sequence[Key]) -> list[bool]: ...

    def read(self, keys: Sequence[Key]) -> list[Payload | None]: ...

    def discard(self, keys: Sequence[Key]) -> None: ...


class TieredPool:
    def __init__(self, host_bytes: int, disk_bytes: int, folder: Path) -> None:
        self.host_used_bytes = 0
        self.disk = DiskTier(disk_bytes, folder)
        self._limit_bytes = host_bytes
        self._entries: OrderedDict[Key, Payload] = OrderedDict()  # least recently used first

    def write(self, entries: Mapping[Key, Payload]) -> None:
        self.discard(list(entries))
        for key, payload in entries.items():
            self._entries[key] = payload.copy()  # or it would pin the whole message it came in
            self.host_used_bytes += len(payload)
            while self.host_used_bytes > self._limit_bytes:
                oldest, evicted = self._entries.popitem(last=False)
                self.host_used_bytes -= len(evicted)
                self.disk.write(oldest, evicted)

    def holds(self, keys: Sequence[Key]) -> list[bool]:
        return [key in self._entries or key in self.disk for key in keys]

    def read(self, keys: Sequence[Key]) -> list[Payload | None]:
        for key in reversed(keys):  # so that a prefix's end goes before its start
            if key in self._entries:
                self._entries.move_to_end(key)
        self.disk.read_ahead(keys)
        return [self._entries[key] if key in self._entries else self.disk.read(key) for key in keys]

    def discard(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self.host_used_bytes -= len(self._entries.pop(key, ()))
            self.disk.discard(key)


class DiskTier:
    def __init__(self, limit_bytes: int, folder: Path) -> None:
        self.used_bytes = 0
        self._limit_bytes = limit_bytes
        self._folder = folder
        self._files: OrderedDict[Key, tuple[int, int]] = OrderedDict()  # size and checksum

    def __contains__(self, key: Key) -> bool:
        return key in self._files

    def write(self, key: Key, payload: Payload) -> None:
        if len(payload) > self._limit_bytes:
            return
        while self.used_bytes + len(payload) > self._limit_bytes:
            self.discard(next(iter(self._files)))
        self._files[key] = (len(payload), zlib.crc32(payload.data))
        self.used_bytes += len(payload)
        try:
            self._folder.mkdir(exist_ok=True)
            (self._folder / key.hex()).write_bytes(payload.data)
        except OSError:  # a full disk costs a recompute
            self.discard(key)

    def read_ahead(self, keys: Sequence[Key]) -> None:
        """Have the disk work on all these files at once."""
        for key in filter(self._files.__contains__, keys):
            with suppress(OSError), (self._folder / key.hex()).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def read(self, key: Key) -> Payload | None:
        if key not in self._files:
            return None
        with suppress(OSError):
            content = (self._folder / key.hex()).read_bytes()
            if (len(content), zlib.crc32(content)) == self._files[key]:
                self._files.move_to_end(key)
                return np.frombuffer(content, np.uint8)
        self.discard(key)
        return None

    def discard(self, key: Key) -> None:
        if key in self._files:
            self.used_bytes -= self._files.pop(key)[0]
            with suppress(OSError):
                (self._folder / key.hex()).unlink()
