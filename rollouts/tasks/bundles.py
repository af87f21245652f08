"""Stores bundles, the pages or files that synthesized tasks are played on, by content hash.

An episode reads its bundle and never the live site, so a task stays the same for ever.
"""

import re
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

from rollouts.base.durable import replacing
from rollouts.base.errors import InputError


@lru_cache(maxsize=8)  # a whole site is the bundle of many tasks
def bundle_name(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]


def bundles_beside(task_file: Path) -> Path:
    return task_file.with_name("bundles")


def write_bundle(folder: Path, data: bytes) -> None:
    if not (path := folder / f"{bundle_name(data)}.json").exists():
        with replacing(path) as partial:
            partial.write_bytes(data)


def read_bundle(folder: Path, name: str) -> bytes:
    path = folder / f"{name}.json"
    data = path.read_bytes() if re.fullmatch("[0-9a-f]{32}", name) and path.is_file() else b""
    if bundle_name(data) != name:
        raise InputError(f"{path}: is missing or damaged. Restore it from a copy.")
    return data
