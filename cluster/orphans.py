"""Keeps a private Ray's processes from outliving a driver that is killed.

Ray's own cleanup is not enough. Its agents, and workers that are starting, retry the head for a
minute. Other workers leave only once their node's process has been reaped, which in a container
with no init is never. So a watchdog finds them all by a marker in their environment.
"""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

_MARK = "ROLLOVER_PRIVATE_RAY"


@contextmanager
def watchdog() -> Iterator[dict[str, str]]:
    """Yields environment variables. Processes that inherit them die with the block or with us."""
    mark = secrets.token_hex(16)
    command = [sys.executable, "-P", __file__, mark]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield {_MARK: mark, "SPT_NOENV": "1"}  # or a process's title overwrites its environment


def marked(variables: Mapping[str, str]) -> set[psutil.Process]:
    """The living processes that have inherited a watchdog's variables."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK) == variables[_MARK]:
                found.add(process)
    return found


def kill(processes: set[psutil.Process], but: tuple[str, ...] = ()) -> None:
    for process in processes:
        with suppress(psutil.Error):
            if process.name() not in but:
                process.kill()


if __name__ == "__main__":
    os.read(0, 1)  # until the driver's end of the pipe closes
    while left := marked({_MARK: sys.argv[1]}):  # repeat, as one may have just started another
        kill(left)
