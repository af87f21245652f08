"""The KV pool's disk tier: one file per block. A damaged or missing file reads as None."""

import os
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rollouts.inference.kv.keys import Key

Payload = NDArray[np.uint8]
"""One block's bytes. Unlike `bytes`, an array crosses processes without being pickled."""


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
        """Ask the OS to start reading all these keys' files in parallel."""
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
