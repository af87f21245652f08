"""Writes a file or a folder so that it appears whole, and on disk, or not at all."""

import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PATTERN = ".*.partial"
FINGERPRINT_BYTES = 2**18

Fingerprint = tuple[int, int]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        sync_tree(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        remove(partial)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)  # a process that is being ended may still write
    else:
        path.unlink(missing_ok=True)


def fingerprint(path: Path) -> Fingerprint:
    """Returns a file's size and a checksum of its two ends. A whole model is too slow to read."""
    size = path.stat().st_size
    with path.open("rb") as file:
        checksum = zlib.crc32(file.read(FINGERPRINT_BYTES))
        file.seek(max(file.tell(), size - FINGERPRINT_BYTES))
        return size, zlib.crc32(file.read(), checksum)


def sync_tree(path: Path) -> None:
    for each in [*path.rglob("*"), path]:
        sync(each)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
