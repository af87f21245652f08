"""Sandboxes on AgentENV or E2B, through the e2b SDK, which reads its own environment variables.

Each is tagged with its run and its owner, and a sandbox without those tags is never destroyed.
"""

import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import ceil

from e2b import AsyncSandbox, CommandExitException, SandboxQuery
from e2b.sandbox.filesystem.filesystem import WriteEntry
from msgspec.json import decode, encode
from msgspec.structs import replace

from rollouts.config.schema import HOST_IMAGE, SandboxConfig
from rollouts.sandbox.images import place_of
from rollouts.sandbox.protocol import (
    CommandResult,
    Limit,
    PathError,
    SandboxError,
    Snapshot,
    path_parts,
    refusal,
    within,
)
from rollouts.types.problems import Image

SPARE_S = 300
"""How long a microVM outlives a command's timeout, so that it expires if its worker dies."""
_PATHS_PER_COMMAND = 50
_FOLDER = "workspace"
"""The workspace folder, in the home directory of the template's user."""


class MicroVms:
    def __init__(self, config: SandboxConfig, run_id: str) -> None:
        self._config, self._mark = config, {"rollover_run": run_id}

    async def create(
        self, owner: str, snapshots: Sequence[bytes] = (), image: Image | None = None
    ) -> "MicroVm":
        template = place_of(image, self._config) if image else HOST_IMAGE
        config, mark = self._config, self._mark | {"rollover_owner": owner}
        known = decode(snapshots[-1], type=list[str]) if snapshots else []
        with _service_errors():
            for stale in await _find(mark):
                uncommitted = set(await _snapshots_of(stale)) - set(known)
                await AsyncSandbox.kill(stale)
                for each in uncommitted:
                    await AsyncSandbox.delete_snapshot(each)
            machine = await AsyncSandbox.create(
                known[-1] if known else config.template if template == HOST_IMAGE else template,
                timeout=_lifetime_s(config),
                metadata=mark,
                allow_internet_access=config.network,
            )
        return MicroVm(machine, config, known, image)

    async def close(self) -> None:
        """There is nothing to close, as each episode destroys its own microVM."""

    async def reap(self) -> None:
        """Destroy the run's microVMs, but not their snapshots. Call only when no worker is left."""
        with _service_errors():
            for each in await _find(self._mark):
                await AsyncSandbox.kill(each)


class MicroVm:
    def __init__(
        self,
        machine: AsyncSandbox,
        config: SandboxConfig,
        snapshots: list[str],
        image: Image | None,
    ) -> None:
        """In a task's own image, commands run as root, as they would in its container."""
        self._machine, self._config, self._snapshots = machine, config, snapshots
        self._image, self._user = image, "root" if image else None
        self._folder = (image and image.workdir) or _FOLDER

    async def run(
        self, command: str, stdin: bytes = b"", timeout_s: float | None = None
    ) -> CommandResult:
        if refused := refusal(command):
            return refused
        config, began = (
            replace(self._config, timeout_s=timeout_s or self._config.timeout_s),
            time.monotonic(),
        )
        folder = shlex.quote(self._folder)
        script = (
            f"cd && mkdir -p {folder} && cd {folder} && exec 2>&- && "
            f"timeout -s KILL {config.timeout_s} bash -c {shlex.quote(command)} "
            f"<{'~/.stdin' if stdin else '/dev/null'} 2>&1 | "
            f"timeout {config.timeout_s + 1} stdbuf -o0 head -c {config.output_bytes + 1}; "
            "exit ${PIPESTATUS[0]}"
        )
        with _service_errors():
            await self._machine.set_timeout(_lifetime_s(config))
            if stdin:
                await self._machine.files.write(".stdin", stdin, user=self._user)
            exit_code, output = await self._shell(script, config)
        limit: Limit | None = None
        if len(output.encode()) > config.output_bytes:
            limit = "output"
        elif exit_code == 137 and time.monotonic() - began >= config.timeout_s:
            limit = "time"
        return CommandResult(
            exit_code, output.encode()[: config.output_bytes].decode(errors="ignore"), limit
        )

    async def write(self, files: Mapping[str, bytes]) -> None:
        entries = [WriteEntry(path=self._inside(path), data=data) for path, data in files.items()]
        with _service_errors():
            for start in range(0, len(entries), _PATHS_PER_COMMAND):
                paths = shlex.join(e["path"] for e in entries[start : start + _PATHS_PER_COMMAND])
                making = 'mkdir -p -- "${p%/*}" && rm -f -- "$p" || exit'
                exit_code, output = await self._shell(
                    f"cd; for p in {paths}; do {making}; done 2>&1"
                )
                if exit_code:
                    raise PathError(output.strip())
            await self._machine.files.write_files(entries, user=self._user)

    async def read(self, path: str) -> bytes:
        inside, limit = self._inside(path), self._config.output_bytes
        with _service_errors():
            finding = f"cd; find {shlex.quote(inside)} -maxdepth 0 -type f -size -{limit + 1}c"
            exit_code, found = await self._shell(finding)
            if exit_code or not found:
                raise PathError(f"{path} is not a plain file of at most {limit:,} bytes")
            return bytes(await self._machine.files.read(inside, format="bytes", user=self._user))

    async def pause(self) -> None:
        with _service_errors():
            await self._machine.pause()

    async def resume(self) -> None:
        with _service_errors():
            await self._machine.connect(_lifetime_s(self._config))

    async def snapshot(self) -> Snapshot:
        """The result also lists the previous snapshot, which is kept until this one is stored."""
        with _service_errors():
            await self._delete(keep=1)
            self._snapshots.append((await self._machine.create_snapshot()).snapshot_id)
        return Snapshot(encode(self._snapshots), is_whole=True)

    async def fork(self) -> "MicroVm":
        with _service_errors():
            [child] = await self._machine.fork(_lifetime_s(self._config), count=1)
            if isinstance(child, Exception):
                raise child
        return MicroVm(child, self._config, [], self._image)

    async def destroy(self, keep_snapshots: bool = False) -> None:
        with _service_errors():
            await self._machine.kill()
        if not keep_snapshots:
            await self._delete(keep=0)

    async def _delete(self, keep: int) -> None:
        """Delete all but the last `keep` snapshots. A failed deletion is retried next time."""
        for each in self._snapshots[: -keep or None]:
            with suppress(SandboxError), _service_errors():
                await AsyncSandbox.delete_snapshot(each)
                self._snapshots.remove(each)

    async def _shell(self, script: str, config: SandboxConfig | None = None) -> tuple[int, str]:
        variables, limit_s = (
            self._image and self._image.variables,
            _lifetime_s(config or self._config),
        )
        try:
            result = await self._machine.commands.run(
                script, envs=variables or None, user=self._user, timeout=limit_s
            )
        except CommandExitException as ended:
            return ended.exit_code, ended.stdout
        return 0, result.stdout

    def _inside(self, path: str) -> str:
        return "/".join((self._folder, *path_parts(within(self._folder, path))))


def _lifetime_s(config: SandboxConfig) -> int:
    return ceil(config.timeout_s) + SPARE_S


async def _find(mark: dict[str, str]) -> list[str]:
    pages, found = AsyncSandbox.list(SandboxQuery(metadata=mark)), []
    while pages.has_next:
        listed = await pages.next_items()
        found += [each.sandbox_id for each in listed if mark.items() <= each.metadata.items()]
    return found


async def _snapshots_of(sandbox_id: str) -> list[str]:
    pages, found = AsyncSandbox.list_snapshots(sandbox_id), []
    while pages.has_next:
        found += [each.snapshot_id for each in await pages.next_items()]
    return found


@contextmanager
def _service_errors() -> Iterator[None]:
    try:
        yield
    except (PathError, SandboxError):
        raise
    except Exception as error:  # the SDK's errors, and its transports', share no other base
        raise SandboxError(f"the sandbox service failed: {error!r:.300}") from error
