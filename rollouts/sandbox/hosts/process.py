"""A host process, seen from its parent. A call that passes its deadline kills the host."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import rollouts
from rollouts.base.child_output import LOG, piped_to
from rollouts.base.tether import NO_GPUS
from rollouts.sandbox.hosts.wire import (
    Act,
    Close,
    HostCall,
    HostResult,
    Open,
    Request,
    frame,
    receive,
)
from rollouts.types.tasks import EnvError

IMPORT_TIMEOUT_S = 120.0
"""The least time that a host gets to import users' files, however short `env.timeout_s` is."""

_BOOT = (
    f"import sys; sys.path.append({str(Path(rollouts.__file__).parents[1])!r}); "
    "from rollouts.sandbox.hosts.main import main; main()"
)


class Hosted(NamedTuple):
    serve: Callable[[socket.socket, str], None]
    """The function that the child runs, given its end of the channel and `code`."""
    what: str
    """For messages: "environment", "reward" or "tool"."""
    code: str
    """The user's class or function, as "file.py:name"."""
    texts: Mapping[str, bytes] = {}
    """Source code by path, which the host runs instead of the files' current contents."""


class HostLostError(EnvError):
    """The host died or was killed during a call, possibly because of a different call."""


class HostProcess:
    def __init__(self, hosted: Hosted, timeout_s: float) -> None:
        self._what = hosted.what
        self.alive = True
        self._timeout_s = timeout_s
        self._call_ids = count(1)
        self._waiting: dict[int, asyncio.Future[HostResult]] = {}
        self._loaded = self._expect(0)
        self._writer: asyncio.StreamWriter | None = None
        self._running = asyncio.create_task(self._run(hosted))

    async def ready(self) -> HostResult:
        """Wait until the user's code has loaded."""
        timeout_s = max(self._timeout_s, IMPORT_TIMEOUT_S)
        return await self._wait(self._loaded, timeout_s, f"importing the {self._what}")

    async def call(self, instance: int, request: Request) -> HostResult:
        await self.ready()
        if not (self.alive and self._writer):
            raise HostLostError(f"the {self._what}'s process died")
        call = HostCall(next(self._call_ids), instance, request)
        result = self._expect(call.id)
        self._writer.write(frame(call))
        name = {Open: "reset", Act: "step", Close: "close"}.get(type(request), "the call")
        return await self._wait(result, self._timeout_s, name)

    async def kill(self) -> None:
        if self.alive:
            self._lose()
            self._running.cancel()
        await asyncio.wait([self._running])

    def _expect(self, call: int) -> asyncio.Future[HostResult]:
        self._waiting[call] = asyncio.get_running_loop().create_future()
        return self._waiting[call]

    async def _wait(
        self, future: asyncio.Future[HostResult], timeout_s: float, name: str
    ) -> HostResult:
        if not future.done():
            await asyncio.wait([future], timeout=timeout_s)
        if not future.done():
            await self.kill()
            raise HostLostError(f"{name} took longer than {timeout_s:g} s (env.timeout_s)")
        if future.cancelled():
            raise HostLostError(f"the {self._what}'s process died during {name}")
        if error := future.result().error:
            if future is self._loaded:
                await self.kill()
            raise EnvError(error)
        return future.result()

    def _lose(self) -> None:
        self.alive = False
        while self._waiting:
            self._waiting.popitem()[1].cancel()

    async def _run(self, hosted: Hosted) -> None:
        server = f"{hosted.serve.__module__}:{hosted.serve.__name__}"
        ours, theirs = socket.socketpair()
        process, stack = None, ExitStack()
        try:
            output, _ = stack.enter_context(piped_to(LOG.write))
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *(
                        sys.executable,
                        "-P",
                        "-u",
                        "-c",
                        _BOOT,
                        str(theirs.fileno()),
                        server,
                        hosted.code,
                    ),
                    stdin=asyncio.subprocess.PIPE,  # closes when this process dies
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | NO_GPUS,
                    start_new_session=True,
                )
            reader, self._writer = await asyncio.open_connection(sock=ours)
            self._writer.write(frame(hosted.texts))
            while self.alive and (result := await receive(reader, HostResult)):
                self._waiting.pop(result.id).set_result(result)
        finally:
            self._lose()
            (self._writer or ours).close()
            with stack:
                if process:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    await process.wait()
