"""The pages that a task is played on, stored under the hash of their content.

An episode reads its bundle and never the live site, so a task stays the same for ever.
"""

from functools import lru_cache
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec import Struct

from rollouts.durable import replacing
from rollouts.errors import InputError


class BundlePage(Struct, frozen=True):
    title: str
    text: str
    links: dict[str, int]
    """From a link's label to the number of its page."""


class Bundle(Struct, frozen=True):
    pages: tuple[BundlePage, ...]
    """An episode starts on the first."""


def write_bundle(folder: Path, bundle: Bundle) -> str:
    data = msgspec.json.encode(bundle)
    name = _name(data)
    with replacing(folder / f"{name}.json") as partial:
        partial.write_bytes(data)
    return name


def read_bundle(folder: Path, name: str) -> bytes:
    path = folder / f"{name}.json"
    data = path.read_bytes() if path.is_file() else b""
    if _name(data) != name:
        raise InputError(f"{path}: is missing or damaged. Restore it from a copy.")
    return data


@lru_cache(maxsize=64)  # a group's members share one
def decode_bundle(data: bytes) -> Bundle:
    return msgspec.json.decode(data, type=Bundle)


def _name(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]
