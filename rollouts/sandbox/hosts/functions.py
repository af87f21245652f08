"""A user's function, a reward or a tool, in processes that can be killed.

A sync function has a process to itself for each call, so a failure is that call's own. An async
one shares a process. If that dies, each call that was in it is retried in a process of its own.
"""

import asyncio
import json
import socket
from collections.abc import Callable, Mapping
from typing import Any

from rollouts.config.schema import EnvConfig
from rollouts.sandbox.hosts.process import Hosted, HostLostError, HostProcess
from rollouts.sandbox.hosts.wire import Invoke


class FunctionHosts:
    def __init__(self, hosted: Hosted, config: EnvConfig) -> None:
        self._hosted, self._timeout_s = hosted, config.timeout_s
        self._idle: list[HostProcess] = []
        self._shared: HostProcess | None = None
        self._slots = asyncio.Semaphore(config.processes)
        self._loading = asyncio.Lock()
        self._facts: dict[str, Any] | None = None

    async def facts(self) -> dict[str, Any]:
        """The `is_async` flag and any tool schema. Raises `EnvError` if loading fails."""
        async with self._loading:
            if self._facts is None:
                self._idle.append(host := self._start())
                self._facts = json.loads((await host.ready()).value)
        return self._facts

    async def call(self, payload: str) -> str:
        if (await self.facts())["is_async"]:
            if not (self._shared and self._shared.alive):
                self._shared = self._take()
            try:
                return (await self._shared.call(0, Invoke(payload))).value
            except HostLostError:
                pass
        async with self._slots:
            host = self._take()
            try:
                return (await host.call(0, Invoke(payload))).value
            except asyncio.CancelledError:  # or the next call would wait behind this one
                await host.kill()
                raise
            finally:
                self._idle.append(host)

    async def close(self) -> None:
        for host in filter(None, (self._shared, *self._idle)):
            await host.kill()

    def _take(self) -> HostProcess:
        self._idle = [each for each in self._idle if each.alive]
        return self._idle.pop() if self._idle else self._start()

    def _start(self) -> HostProcess:
        return HostProcess(self._hosted, self._timeout_s)


class HostPool:
    """One `FunctionHosts` for each function, however many sources and harnesses name it."""

    def __init__(self, config: EnvConfig, texts: Mapping[str, bytes] = {}) -> None:
        self.config, self._texts = config, texts
        self._hosts: dict[tuple[str, str], FunctionHosts] = {}

    def of(
        self, serve: Callable[[socket.socket, str], None], what: str, code: str
    ) -> FunctionHosts:
        if (what, code) not in self._hosts:
            hosted = Hosted(serve, what, code, self._texts)
            self._hosts[what, code] = FunctionHosts(hosted, self.config)
        return self._hosts[what, code]

    async def close(self) -> None:
        for each in self._hosts.values():
            await each.close()
