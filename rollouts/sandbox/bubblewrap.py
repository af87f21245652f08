"""Runs one command under bubblewrap, which shares the host's kernel.

The command has no network, no capabilities and none of the host's environment. It sees only what
is mounted for it. When `run` returns, none of its processes is left, and they die with the caller.
"""

import json
import os
import platform
import selectors
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from rollouts.sandbox.mounts import Mounts
from rollouts.sandbox.protocol import Limit, SandboxError
from rollouts.sandbox.seccomp import MACHINES, filter_of

INSTALL = "Install it, as with `apt install bubblewrap`."
WORKSPACE = "/workspace"
NOBODY = 65534
WATCH_INTERVAL_S = 0.1

_ISOLATED = (
    *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
    *("--hostname", "sandbox", "--dev", "/dev"),
)
_CONFINED = (*_ISOLATED, "--as-pid-1", "--clearenv")
_AS_NOBODY = (
    *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
    *("--inh-caps=-all", "--bounding-set=-all"),
)


class Bounds(NamedTuple):
    timeout_s: float
    output_bytes: int = 2**22
    tmp_bytes: int = 2**26
    ulimit: str = "-c 0"
    """Arguments for bash's `ulimit`. They apply only to a command that has a workspace."""
    watch: Callable[[int], Limit | None] = lambda _: None
    """Polled with the pid of the sandbox's first process. Returns a limit that is exceeded."""


class Ended(NamedTuple):
    exit_code: int
    output: bytes
    limit: Limit | None


@cache
def sandbox_problem() -> str | None:
    """Why bubblewrap cannot run commands on this machine, or None if it can."""
    if not shutil.which("bwrap"):
        return f"bubblewrap is not installed. {INSTALL}"
    if platform.machine() not in MACHINES:
        return f"the sandbox runs on {' and '.join(MACHINES)} only."
    trial = _trial("--size", "4096", "--tmpfs", "/tmp")
    return f"bubblewrap does not work here: {trial.stderr.strip()}" if trial.returncode else None


@cache
def is_root() -> bool:
    """Whether we are root. Root ignores process limits, so commands then run as `nobody`."""
    mapped = Path("/proc/self/uid_map").read_text().split()[2::3]
    return os.geteuid() == 0 and sum(map(int, mapped)) > NOBODY


@cache
def _may_mount_proc() -> bool:
    """Whether /proc can be mounted. It cannot in a container that masks parts of its /proc."""
    return not _trial("--proc", "/proc").returncode


def _trial(*options: str) -> subprocess.CompletedProcess[str]:
    command = ["bwrap", "--ro-bind", "/", "/", *_CONFINED, *options, "/bin/true"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def run(
    command: Sequence[str],
    mounts: Mounts,
    stdin: bytes,
    bounds: Bounds,
    environment: Mapping[str, str],
) -> Ended:
    """Run a command and block until it ends. Without a workspace, stderr is discarded."""
    if problem := sandbox_problem():
        raise SandboxError(problem)
    with ExitStack() as stack:
        passed: list[int] = []
        as_descriptor = partial(_as_descriptor, stack, passed)
        options = _options(mounts, bounds, environment, as_descriptor)
        info_read, info_write = os.pipe()
        waiting, release = os.pipe()
        for each in (info_read, release):
            stack.callback(os.close, each)
        options += ["--info-fd", str(info_write)]
        if changes_user := bool(mounts.workspace and is_root()):
            options += ["--unshare-user", "--userns-block-fd", str(waiting)]
            options += [
                w for cap in ("SETUID", "SETGID", "SETPCAP") for w in ("--cap-add", f"CAP_{cap}")
            ]
            command = [*_AS_NOBODY, *command]
        if mounts.workspace:  # bash stays pid 1: changing user would undo --die-with-parent
            first = f'ulimit {bounds.ulimit} || exit; exec 3>&2 2>&-; "$@" 2>&3 3>&-; exit $?'
            command = ["/bin/bash", "-c", first, "bash", *command]
        try:
            process = subprocess.Popen(
                ["bwrap", *_CONFINED, *options, *command],
                stdin=int(as_descriptor(stdin)),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if mounts.workspace else subprocess.DEVNULL,
                pass_fds=[*passed[:-1], info_write, *[waiting] * changes_user],
                env={"PATH": os.environ.get("PATH", os.defpath)},
            )
        finally:
            os.close(info_write)
            os.close(waiting)
        stack.enter_context(process)
        stack.callback(process.kill)
        first_pid = _first_process(info_read)
        if changes_user:
            assert process.stdout
            for each in (passed[-1], process.stdout.fileno()):  # or /dev/stdout would not open
                os.fchown(each, NOBODY, NOBODY)
            for kind in ("uid", "gid"):
                Path(f"/proc/{first_pid}/{kind}_map").write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")
            os.write(release, b"1")
        return _wait_for_exit(process, first_pid, bounds)


def service_command(
    mounts: Mounts, writable: Sequence[Path], has_network: bool, tmp_bytes: int, stack: ExitStack
) -> tuple[list[str], list[int]]:
    """The bubblewrap prefix for a long-running command, and the descriptors to pass to it.

    The command keeps the environment that it is started with. It starts in the first of
    `writable`, and each of those is mounted at the same path as on the host.
    """
    if problem := sandbox_problem():
        raise SandboxError(problem)
    passed: list[int] = []
    as_descriptor = partial(_as_descriptor, stack, passed)
    options = [
        _ISOLATED,
        ("--share-net",) if has_network else (),
        *_mount_options(mounts, tmp_bytes, as_descriptor),
        *(("--bind", str(each), str(each)) for each in writable),
        ("--proc", "/proc") if _may_mount_proc() else (),
        ("--remount-ro", "/", "--chdir", str(writable[0])),
        ("--seccomp", as_descriptor(filter_of(may_start_processes=True))),
    ]
    return ["bwrap", *(word for each in options for word in each), "--"], passed


def _as_descriptor(stack: ExitStack, passed: list[int], data: bytes) -> str:
    """Put `data` in a temporary file for bubblewrap, and return its descriptor's number."""
    file = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    file.write(data)
    file.seek(0)
    passed.append(file.fileno())
    return str(file.fileno())


def _options(
    mounts: Mounts,
    bounds: Bounds,
    environment: Mapping[str, str],
    as_descriptor: Callable[[bytes], str],
) -> list[str]:
    options = [
        *(("--setenv", *each) for each in environment.items()),
        *_mount_options(mounts, bounds.tmp_bytes, as_descriptor),
        ("--bind", str(mounts.workspace), mounts.workdir) if mounts.workspace else (),
        ("--proc", "/proc") if mounts.workspace and _may_mount_proc() else (),
        ("--remount-ro", "/", "--chdir", mounts.workdir if mounts.workspace else "/tmp"),
        ("--seccomp", as_descriptor(filter_of(may_start_processes=bool(mounts.workspace)))),
    ]
    return [word for each in options for word in each]


def _mount_options(
    mounts: Mounts, tmp_bytes: int, as_descriptor: Callable[[bytes], str]
) -> list[tuple[str, ...]]:
    scratch = ("--perms", "1777", "--size", str(tmp_bytes), "--tmpfs")
    return [
        *((*scratch, path) for path in mounts.scratch),
        (*scratch, "/dev/shm", "--remount-ro", "/dev"),
        *(("--dir", path) for path in mounts.folders),
        *(("--symlink", target, path) for path, target in mounts.links.items()),
        *(("--ro-bind-try", host, inside) for inside, host in mounts.bound.items()),
        *(("--tmpfs", path, "--remount-ro", path) for path in mounts.emptied),
        *(
            ("--perms", "0444", "--ro-bind-data", as_descriptor(data), path)
            for path, data in mounts.files.items()
        ),
    ]


def _first_process(pipe: int) -> int:
    info = b""
    while b"}" not in info:
        if not (chunk := os.read(pipe, 4096)):
            raise SandboxError("bubblewrap could not make a sandbox")
        info += chunk
    return int(json.loads(info)["child-pid"])


def _wait_for_exit(process: subprocess.Popen[bytes], first_pid: int, bounds: Bounds) -> Ended:
    """Read output until exit or a limit. When the first process ends, all the others die too."""
    assert process.stdout
    output, began = bytearray(), time.monotonic()
    limit: Limit | None = None
    watch_at = began + WATCH_INTERVAL_S
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while not limit:
            if selector.select(max(0, watch_at - time.monotonic())):
                if not (chunk := os.read(process.stdout.fileno(), 2**16)):
                    break
                output += chunk
            if len(output) > bounds.output_bytes:
                limit = "output"
            elif (now := time.monotonic()) > began + bounds.timeout_s:
                limit = "time"
            elif now >= watch_at:
                limit = bounds.watch(first_pid)
                watch_at = time.monotonic() + WATCH_INTERVAL_S
    if limit and process.poll() is None:  # while bwrap lives, `first_pid` cannot have been reused
        with suppress(ProcessLookupError):
            os.kill(first_pid, signal.SIGKILL)
    return Ended(process.wait(), bytes(output[: bounds.output_bytes]), limit)
