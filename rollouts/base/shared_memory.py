"""Memory that other processes of this user on this machine can map by a path.

It takes room only where it is written, `/dev/shm` does not limit it, and it is freed when its last
process ends, however that ends.
"""

import mmap
import os
import weakref
from pathlib import Path


class SharedMemory:
    def __init__(self, size: int = 0) -> None:
        descriptor = os.memfd_create("rollover")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")


def map_file(path: Path) -> mmap.mmap:
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)
