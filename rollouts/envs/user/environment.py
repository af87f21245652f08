"""Runs a user's environment in a host process, and rebuilds it if that process is lost.

The instances of a class share a host process, unless they are isolated. When a shared host is
lost, each is rebuilt from its snapshot, or by repeating its actions. Any that was in a call may
be the cause, so it repeats the call in a private host: only a failure there fails the attempt.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from itertools import count
from socket import socket
from typing import Literal, NamedTuple

from msgspec.structs import replace

from rollouts.envs.user.host import serve_alone, serve_shared
from rollouts.sandbox.hosts.process import Hosted, HostLostError, HostProcess
from rollouts.sandbox.hosts.wire import MAX_OBSERVATION_CHARS, Act, Close, Open
from rollouts.types.messages import Call, shortened
from rollouts.types.tasks import EnvError, EnvHistory, FinalError, StateLostError, Step

MAX_SUSPECTS_AT_ONCE = 8


class HostKind(NamedTuple):
    what: str
    shared: Callable[[socket, str], None]
    alone: Callable[[socket, str], None]


_ENVIRONMENT = HostKind("environment", serve_shared, serve_alone)
IfLost = Literal["restart", "fail", "go_on"]
"""What becomes of an attempt whose environment answers otherwise when it is rebuilt."""


class EnvHosts:
    """The host processes of one class. Classes never share one, as module names may clash."""

    def __init__(
        self,
        env: str,
        timeout_s: float,
        isolate: bool = False,
        texts: Mapping[str, bytes] = {},
        kind: HostKind = _ENVIRONMENT,
    ) -> None:
        self.isolate, self.what = isolate, kind.what
        self.instance_ids = count()
        self._hosted, self._serve_shared = Hosted(kind.alone, kind.what, env, texts), kind.shared
        self._timeout_s = timeout_s
        self._shared: HostProcess | None = None
        self._suspects = asyncio.Semaphore(MAX_SUSPECTS_AT_ONCE)

    def shared(self) -> HostProcess:
        if not (self._shared and self._shared.alive):
            hosted = self._hosted._replace(serve=self._serve_shared)
            self._shared = HostProcess(hosted, self._timeout_s)
        return self._shared

    def private(self) -> HostProcess:
        """Starts an unshared host process, which the caller must kill."""
        return HostProcess(self._hosted, self._timeout_s)

    @asynccontextmanager
    async def quarantine(self) -> AsyncIterator[HostProcess]:
        async with self._suspects:
            host = self.private()
            try:
                yield host
            finally:
                await host.kill()

    async def check(self) -> None:
        """Raise `EnvError` unless the class loads and has the methods of an environment."""
        async with self.quarantine() as host:
            await host.ready()

    async def close(self) -> None:
        if self._shared:
            await self._shared.kill()


class UserEnvironment:
    def __init__(
        self,
        hosts: EnvHosts,
        row: str,
        max_context: int = 0,
        result_chars: int = MAX_OBSERVATION_CHARS,
        if_lost: IfLost = "restart",
    ) -> None:
        self._result_chars, self._if_lost, self._note = result_chars, if_lost, ""
        self._max_chars = max(MAX_OBSERVATION_CHARS, 16 * max_context)
        self._hosts = hosts
        self._row = row
        self._id = next(hosts.instance_ids)
        self._host: HostProcess | None = None
        self._seed = 0
        self._snapshot: bytes | None = None
        self._actions: list[str | Call] = []
        self._observations: list[str] = []  # the first is from reset

    async def reset(self, seed: int) -> Step:
        self._seed = seed
        return await self._call(Open(self._row, seed, None, self._max_chars))

    async def resume(self, past: EnvHistory) -> None:
        """Records the history. The instance is rebuilt from it at the next step."""
        self._seed, self._snapshot = past.seed, past.snapshot
        self._actions, self._observations = list(past.actions), list(past.observations)

    async def step(self, action: str | Call) -> Step:
        step = await self._call(Act(action))
        self._actions.append(action)
        note, self._note = self._note, ""
        return replace(step, note=note) if note else step

    async def close(self) -> None:
        host, self._host = self._host, None
        if host is None:
            return
        try:
            with suppress(EnvError):  # the episode's result stands
                await host.call(self._id, Close())
        finally:
            if self._hosts.isolate:
                await host.kill()

    async def _call(self, request: Open | Act) -> Step:
        if self._hosts.isolate:
            own = self._host if self._host and self._host.alive else self._hosts.private()
            return await self._call_in(own, request)
        try:
            return await self._call_in(self._hosts.shared(), request)
        except HostLostError:
            async with self._hosts.quarantine() as host:
                try:
                    return await self._call_in(host, request)
                finally:
                    await self.close()

    async def _call_in(self, host: HostProcess, request: Open | Act) -> Step:
        moved, self._host = host is not self._host, host
        if moved and isinstance(request, Act):
            try:
                await self._rebuild(host)
            except HostLostError:
                raise
            except EnvError as error:
                lost = StateLostError if self._if_lost == "restart" else FinalError
                raise lost(str(error)) from error
        step = await self._ask(host, request)
        self._snapshot = step.snapshot
        self._observations.append(step.observation)
        return step

    async def _ask(self, host: HostProcess, request: Open | Act) -> Step:
        step = (await host.call(self._id, request)).step
        if isinstance(request, Act) and isinstance(request.action, Call):
            return replace(step, observation=shortened(step.observation, self._result_chars))
        return step

    async def _rebuild(self, host: HostProcess) -> None:
        opening = Open(self._row, self._seed, self._snapshot, self._max_chars)
        if self._snapshot is not None:
            await host.call(self._id, opening)
            return
        requests: list[Open | Act] = [opening, *map(Act, self._actions)]
        for turn, (request, seen) in enumerate(zip(requests, self._observations, strict=True)):
            if (await self._ask(host, request)).observation != seen:
                problem = (
                    f"the {self._hosts.what} was lost, and observation {turn} differed when its "
                    "actions were repeated. Make it follow its seed, or give it snapshot and "
                    "restore"
                )
                if self._if_lost != "go_on":
                    raise EnvError(problem)
                self._note = self._note or problem
