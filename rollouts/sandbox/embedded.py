"""Sandboxes on this machine. The workspace is the whole state: only files outlive a command.

So a sandbox that waits has no process, and pausing it has nothing to do.
"""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeVar

import psutil

from rollouts.base.scratch import scratch_folder
from rollouts.config.schema import SandboxConfig
from rollouts.sandbox import bubblewrap
from rollouts.sandbox.bubblewrap import NOBODY, Bounds
from rollouts.sandbox.images import image_mounts, root_of
from rollouts.sandbox.mounts import Mounts, system_mounts
from rollouts.sandbox.protocol import CommandResult, Limit, SandboxError, Snapshot, refusal, within
from rollouts.sandbox.tree import FileTree, remove_tree
from rollouts.types.problems import Image

T = TypeVar("T")

MAX_AT_ONCE = 128
"""The most commands and file operations that one worker runs at once."""


class EmbeddedSandboxes:
    def __init__(
        self, config: SandboxConfig, limits_each_process: bool = True, hidden: Sequence[str] = ()
    ) -> None:
        """Turn `limits_each_process` off for a browser, which maps far more than it uses."""
        self.config, self.limits_each_process = config, limits_each_process
        user = (NOBODY, NOBODY) if bubblewrap.is_root() else (os.getuid(), os.getgid())
        self.mounts = system_mounts(config.mounts, hidden, *user)
        self.threads = ThreadPoolExecutor(MAX_AT_ONCE, "sandbox")
        self._stack = ExitStack()
        self._folder = self._stack.enter_context(scratch_folder())  # removes dead workers' too
        self._numbers = count()

    async def create(
        self, owner: str, snapshots: Sequence[bytes] = (), image: Image | None = None
    ) -> "EmbeddedSandbox":
        if problem := bubblewrap.sandbox_problem():
            raise SandboxError(problem)
        mounts, variables, first = self.mounts, _environment(), None
        if image:
            root = await asyncio.to_thread(root_of, image, self.config)
            if root.folder:
                mounts, first = image_mounts(root.folder), root.folder / root.workdir.lstrip("/")
            above = [str(each) for each in Path(root.workdir).parents[-2::-1]]
            mounts = mounts._replace(
                workdir=root.workdir,
                folders=[*mounts.folders, *above],
                scratch=("/tmp", "/logs", "/tests"),
            )
            variables |= root.variables

        def fill(tree: FileTree) -> None:
            if first and not snapshots:
                tree.copy_from(first)
            else:
                tree.restore(snapshots)

        return await self.filled(fill, mounts, variables)

    async def close(self) -> None:
        await asyncio.to_thread(self._stack.close)

    async def filled(
        self, fill: Callable[[FileTree], None], mounts: Mounts, variables: Mapping[str, str]
    ) -> "EmbeddedSandbox":
        tree = FileTree(self._folder / str(next(self._numbers)), self.config.disk_bytes)
        sandbox = EmbeddedSandbox(self, tree, mounts._replace(workspace=tree.root), variables)
        try:
            await sandbox.do(partial(fill, tree))
        except BaseException:
            await sandbox.destroy()
            raise
        return sandbox


class EmbeddedSandbox:
    def __init__(
        self, maker: EmbeddedSandboxes, tree: FileTree, mounts: Mounts, variables: Mapping[str, str]
    ) -> None:
        self._mounts, self._variables = mounts, variables
        self._maker, self._tree, self._config = maker, tree, maker.config
        self._busy = threading.Lock()  # a thread runs on if the task awaiting it is cancelled
        self._is_destroyed = False

    async def run(
        self, command: str, stdin: bytes = b"", timeout_s: float | None = None
    ) -> CommandResult:
        work = partial(self._run, command, stdin, timeout_s or self._config.timeout_s)
        return refusal(command) or await self.do(work)

    async def write(self, files: Mapping[str, bytes]) -> None:
        inside = {within(self._mounts.workdir, path): data for path, data in files.items()}
        await self.do(partial(self._tree.write, inside))

    async def read(self, path: str) -> bytes:
        path = within(self._mounts.workdir, path)
        return await self.do(partial(self._tree.read, path, self._config.output_bytes))

    async def pause(self) -> None:
        """There is nothing to pause, as no process outlives its command."""

    async def resume(self) -> None:
        """There is nothing to resume, as the files stay on disk."""

    async def snapshot(self) -> Snapshot:
        return await self.do(self._tree.snapshot)

    async def fork(self) -> "EmbeddedSandbox":
        return await self._maker.filled(self._tree.copy_to, self._mounts, self._variables)

    async def destroy(self, keep_snapshots: bool = False) -> None:
        self._is_destroyed = True
        await self.do(partial(remove_tree, self._tree.root))

    async def do(self, work: Callable[[], T]) -> T:
        def alone() -> T:
            with self._busy:
                return work()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._maker.threads, alone)
        except OSError as error:
            raise SandboxError(f"the sandbox failed: {error}") from error

    def _run(self, command: str, stdin: bytes, timeout_s: float) -> CommandResult:
        config, began = self._config, time.time_ns()
        ulimit = f"-c 0 -u {config.processes} -f {config.disk_bytes // 1024 + 1}"
        ulimit += f" -d {config.memory_bytes // 1024}" * self._maker.limits_each_process
        tmp_bytes = config.memory_bytes // 4
        bounds = Bounds(timeout_s, config.output_bytes, tmp_bytes, ulimit, self._watch)
        words = ["bash", "-c", command]
        ended = bubblewrap.run(words, self._mounts, stdin, bounds, self._variables)
        limit = "disk" if self._tree.trim(began) else ended.limit
        return CommandResult(ended.exit_code, ended.output.decode(errors="replace"), limit)

    def _watch(self, first_process: int) -> Limit | None:
        """Check total memory and disk use, as the kernel limits only each process and file."""
        if self._is_destroyed:
            return "time"
        if _memory_is_over(first_process, self._config.memory_bytes):
            return "memory"
        return "disk" if self._tree.is_over() else None


def _memory_is_over(first_process: int, limit_bytes: int) -> bool:
    resident: dict[psutil.Process, int] = {}
    with suppress(psutil.Error):
        for each in psutil.Process(first_process).children(recursive=True):
            with suppress(psutil.Error):
                resident[each] = each.memory_info().rss
    if sum(resident.values()) > limit_bytes:  # PSS counts shared pages once, but is slow to read
        for each in resident:
            with suppress(psutil.Error):
                resident[each] = each.memory_full_info().pss
    return sum(resident.values()) > limit_bytes


def _environment() -> dict[str, str]:
    path = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
    git = {f"GIT_{a}_{b}": "agent" for a in ("AUTHOR", "COMMITTER") for b in ("NAME", "EMAIL")}
    return {"PATH": path, "HOME": "/tmp", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1", **git}
