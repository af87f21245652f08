"""Reads what child processes print, so that none of them can fill a disk."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

MAX_LOGGED_BYTES = 8_000_000
"""The limit for all the children of one process together."""
_PIPE_BYTES = 2**16


@contextmanager
def piped_to(sink: Callable[[bytes], None]) -> Iterator[tuple[int, Callable[[], None]]]:
    """Yields a descriptor for a child to write to, and a function that reads pending output."""
    ours, theirs = os.pipe()
    os.set_blocking(ours, False)

    def read() -> None:
        with suppress(BlockingIOError):
            sink(os.read(ours, _PIPE_BYTES))

    loop = asyncio.get_running_loop()
    loop.add_reader(ours, read)
    try:
        yield theirs, read
    finally:
        loop.remove_reader(ours)
        read()
        os.close(ours)
        os.close(theirs)


class BoundedLog:
    """Passes output on to standard error, up to `MAX_LOGGED_BYTES`."""

    def __init__(self) -> None:
        self._bytes_left = MAX_LOGGED_BYTES

    def write(self, data: bytes) -> None:
        if self._bytes_left <= 0:
            return
        self._bytes_left -= len(data)
        if self._bytes_left <= 0:
            data += (
                b"\nEnvironments, rewards and tools have printed so much that no more is shown.\n"
            )
        with suppress(OSError), open(2, "wb", closefd=False) as log:
            log.write(data)


LOG = BoundedLog()
