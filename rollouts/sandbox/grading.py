"""Sandboxes for our own graders, which run a compiler or a browser on what an agent wrote.

Each is new, has no network, and gets only what its grader puts there. The config's limits are for
the agent's commands, so these are raised to what such programs need.
"""

import asyncio
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import TypeVar

from msgspec.structs import replace

from rollouts.config.schema import Config, SandboxConfig
from rollouts.sandbox.protocol import Sandbox, SandboxError, Sandboxes, discarding
from rollouts.sandbox.providers import open_sandboxes

T = TypeVar("T")

_MIN_LIMITS = {
    "timeout_s": 180.0,
    "output_bytes": 32_000_000,
    "processes": 2048,
    "memory_bytes": 4_000_000_000,
    "disk_bytes": 250_000_000,
}
_BROWSER_FILES = ("/etc/fonts", "/var/cache/fontconfig", "/etc/chromium.d", "/etc/chromium")


class GradingSandboxes:
    def __init__(self, config: Config, run_id: str) -> None:
        self.config, self._run_id = config.sandbox, run_id
        self._tries = 1 + config.env.retries
        self._slots = asyncio.Semaphore(config.env.processes)
        self._sandboxes: Sandboxes | None = None
        self._names = (f"grader.{token_hex(4)}.{number}" for number in count())

    async def use(self, work: Callable[[Sandbox], Awaitable[T]]) -> T:
        """Run `work` in a new sandbox. Retry failures, as the episode may have taken hours."""
        for _ in range(self._tries - 1):
            with suppress(SandboxError):
                return await self._try(work)
        return await self._try(work)

    async def close(self) -> None:
        if self._sandboxes:
            await self._sandboxes.close()

    async def _try(self, work: Callable[[Sandbox], Awaitable[T]]) -> T:
        async with self._slots:
            self._sandboxes = self._sandboxes or open_sandboxes(
                _with_grader_limits(self.config), self._run_id, limits_each_process=False
            )
            async with discarding(await self._sandboxes.create(next(self._names))) as sandbox:
                return await work(sandbox)


def _with_grader_limits(config: SandboxConfig) -> SandboxConfig:
    limits = {name: max(getattr(config, name), least) for name, least in _MIN_LIMITS.items()}
    browser = shutil.which(config.chromium)
    homes = [Path(browser), Path(browser).resolve().parent] if browser else []
    mounts = (*_BROWSER_FILES, *(str(e) for e in homes if not e.is_relative_to("/usr")))
    return replace(config, **limits, mounts=(*config.mounts, *mounts), network=False)
