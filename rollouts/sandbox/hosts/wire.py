"""The length-prefixed messages between an episode worker and a host process."""

import asyncio
import socket
import struct
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct

from rollouts.types.messages import Call
from rollouts.types.tasks import Step

T = TypeVar("T")

MAX_OBSERVATION_CHARS = 2**22
"""About a million tokens. A larger `sampling.max_context` raises it."""
_LENGTH = struct.Struct("!Q")


class Open(Struct, frozen=True, tag=True):
    """Construct and reset an instance, and then restore it if there is a snapshot."""

    row: str
    seed: int
    snapshot: bytes | None = None
    max_chars: int = MAX_OBSERVATION_CHARS


class Act(Struct, frozen=True, tag=True):
    action: str | Call


class Close(Struct, frozen=True, tag=True):
    pass


class Inspect(Struct, frozen=True, tag=True):
    """Return a checksum of each of the instance's attributes."""


class Invoke(Struct, frozen=True, tag=True):
    """Call the user's function, in a host that serves a function rather than a class."""

    payload: str


Request = Open | Act | Close | Inspect | Invoke


class HostCall(Struct, frozen=True):
    id: int
    instance: int
    request: Request


class HostResult(Struct, frozen=True):
    """The answer to a call. A host's first message, numbered 0, says that its code loaded."""

    id: int
    step: Step = Step("", 0.0)
    error: str | None = None
    value: str = ""
    """The result of an `Invoke` or an `Inspect`, or a function's facts once it has loaded."""


def frame(message: HostCall | HostResult | Mapping[str, bytes]) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


def receive_code(channel: socket.socket) -> dict[str, bytes]:
    """The worker's first message: the texts of users' files, by path."""
    [size] = _LENGTH.unpack(channel.recv(_LENGTH.size, socket.MSG_WAITALL))
    return msgspec.msgpack.decode(channel.recv(size, socket.MSG_WAITALL), type=dict[str, bytes])


async def receive(reader: asyncio.StreamReader, kind: type[T]) -> T | None:
    """The next message, or None once the other side has gone."""
    try:
        [size] = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return msgspec.msgpack.decode(await reader.readexactly(size), type=kind)
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
