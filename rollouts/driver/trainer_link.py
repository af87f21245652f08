"""The connection between a driver and the user's trainer that started it, and the driver's end.

The trainer's end is `rollouts.live`. Its process may end in any way: the driver then stops.
"""

import asyncio
import json
import os
import queue
import signal
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rollouts.base.errors import InputError, RunError
from rollouts.store.reader import read_run
from rollouts.store.run_dir import RunDir
from rollouts.types.trajectory import Batch


class RunStanding(Struct, frozen=True, tag=True):
    """Tells the trainer the committed version, as the run opens and after each update."""

    version: int


class Offer(Struct, frozen=True, tag=True):
    batch: Batch
    weights: str
    state: str
    """`weights` and `state` are empty folders, for the trainer to save the next version in."""


class Failure(Struct, frozen=True, tag=True):
    message: str
    is_bad_input: bool


class Saved(Struct, frozen=True, tag=True):
    """The trainer has filled the folders of the last offer."""


Message = RunStanding | Offer | Failure | Saved


class Link:
    """Sends and receives messages as JSON lines, which keep a task's row unchanged."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        with self._sending, suppress(ConnectionError):  # `receive` reports a lost connection
            self._socket.sendall(json.dumps(msgspec.to_builtins(message)).encode() + b"\n")

    def receive(self) -> Any:
        """Returns the next message, or None once the other end has gone."""
        with suppress(ConnectionError):
            if (line := self._lines.readline()).endswith(b"\n"):
                return msgspec.convert(json.loads(line), Message)
        return None

    def close(self) -> None:
        """Ends the connection, even if a forked child, such as a data loader, holds it too."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self._socket.close()


class OwnTrainer:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._link = Link(socket.socket(fileno=descriptor))
        self._saved: queue.SimpleQueue[Saved] = queue.SimpleQueue()
        self.send = self._link.send
        threading.Thread(target=self._listen, daemon=True).start()

    async def offer(self, batch: Batch, weights: Path, state: Path) -> None:
        """Sends a batch to the trainer, and returns once it has filled the two folders."""
        await asyncio.to_thread(self.send, Offer(batch, str(weights), str(state)))
        while self._saved.empty():
            await asyncio.sleep(0.01)
        self._saved.get()

    def fail(self, error: InputError | RunError) -> None:
        self.send(Failure(str(error), isinstance(error, InputError)))

    def finished(self, run_dir: RunDir) -> None:
        """Sends the trainer the final version of a run that had nothing left to do."""
        with read_run(run_dir, verify=(), claimed=True) as view:
            self.send(RunStanding(view.status().version))

    def _listen(self) -> None:
        while message := self._link.receive():
            self._saved.put(message)
        os.kill(os.getpid(), signal.SIGINT)
