"""Runs one command under bubblewrap, which shares the host's kernel.

The command has no network, no capabilities and none of the host's environment. It sees only what
is mounted for it, can write only to a small /tmp, and can start no process or thread.
"""

import errno
import os
import platform
import selectors
import shutil
import struct
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import IO, NamedTuple

TMP_BYTES = 2**26
MAX_OUTPUT_BYTES = 2**22
INSTALL = "Install it, as with `apt install bubblewrap`."

_CONFINED = (
    *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--clearenv"),
    *("--dev", "/dev", "--remount-ro", "/dev"),
)


_CLONES = {"x86_64": (0xC000003E, (56, 57, 58, 435)), "aarch64": (0xC00000B7, (220, 435))}
"""For each machine, its number in seccomp, and the system calls that make a process."""


class Mounts(NamedTuple):
    """All are read-only, and each kind covers those before it."""

    bound: Mapping[str, str] = {}
    """The host's path for each path inside. One that is missing is left out."""
    emptied: Sequence[str] = ()
    files: Mapping[str, bytes] = {}


@cache
def sandbox_problem() -> str | None:
    """Why no command can run here, if none can."""
    if not (program := shutil.which("bwrap")):
        return f"bubblewrap is not installed. {INSTALL}"
    if platform.machine() not in _CLONES:
        return f"the sandbox runs on {' and '.join(_CLONES)} only."
    command = [program, "--ro-bind", "/", "/", *_CONFINED, "--size", "4096", "--tmpfs", "/tmp"]
    trial = subprocess.run([*command, "/bin/true"], capture_output=True, text=True, check=False)
    return f"bubblewrap does not work here: {trial.stderr.strip()}" if trial.returncode else None


def run(
    command: Sequence[str],
    mounts: Mounts,
    stdin: bytes,
    timeout_s: float,
    environment: Mapping[str, str],
) -> bytes:
    """What it had printed when it ended, or was ended at a limit. It blocks."""
    with ExitStack() as stack:

        def holding(data: bytes) -> int:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            file.write(data)
            file.seek(0)
            return file.fileno()

        files = {path: holding(data) for path, data in mounts.files.items()}
        rules = holding(_no_clones())
        options = [
            *(("--setenv", *each) for each in environment.items()),
            ("--size", str(TMP_BYTES), "--tmpfs", "/tmp"),
            *(("--ro-bind-try", host, inside) for inside, host in mounts.bound.items()),
            *(("--tmpfs", path, "--remount-ro", path) for path in mounts.emptied),
            *(("--ro-bind-data", str(number), path) for path, number in files.items()),
            ("--remount-ro", "/", "--chdir", "/tmp", "--seccomp", str(rules)),
        ]
        process = subprocess.Popen(
            ["bwrap", *_CONFINED, *(word for each in options for word in each), *command],
            stdin=holding(stdin),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[rules, *files.values()],
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        assert process.stdout
        return _read(process.stdout, time.monotonic() + timeout_s)


def _no_clones() -> bytes:
    """A seccomp filter. A limit on the number of processes would not hold for root."""
    machine, calls = _CLONES[platform.machine()]
    load, if_equal, if_at_least, give = 0x20, 0x15, 0x35, 0x06
    count = len(calls)
    program = [  # a jump counts the instructions that it skips, and all lead to the last
        (load, 0, 0, 4),
        (if_equal, 0, count + 3, machine),
        (load, 0, 0, 0),
        (if_at_least, count + 1, 0, 0x40000000),  # the calls of x32
        *((if_equal, count - place, 0, call) for place, call in enumerate(calls)),
        (give, 0, 0, 0x7FFF0000),
        (give, 0, 0, 0x00050000 | errno.EPERM),
    ]
    return b"".join(struct.pack("HBBI", *each) for each in program)


def _read(pipe: IO[bytes], deadline: float) -> bytes:
    output = bytearray()
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while len(output) < MAX_OUTPUT_BYTES and (left_s := deadline - time.monotonic()) > 0:
            if not (selector.select(left_s) and (chunk := os.read(pipe.fileno(), 2**16))):
                break
            output += chunk
    return bytes(output)
