"""Keeps a private Ray's processes from outliving a driver that is killed.

Ray's own ways fall short twice. Its agents spend a minute trying to report the death. Its workers
leave only once their node's process has been reaped, which in a container with no init is never.
"""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

_PR_SET_PDEATHSIG = 1
_WATCHDOG = """
import contextlib, signal, sys
sys.stdin.read()
for handle in sys.argv[1:]:
    with contextlib.suppress(OSError):
        signal.pidfd_send_signal(int(handle), signal.SIGKILL)
"""


def die_with_parent() -> None:
    """Each worker calls this as it starts."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


@contextmanager
def killed_if_we_are(process_ids: Iterable[int]) -> Iterator[None]:
    """By handles, which unlike ids never come to mean another process."""
    with ExitStack() as opened:
        handles = []
        for each in process_ids:
            with suppress(OSError, AttributeError):  # it has ended, or this system has no handles
                handles.append(os.pidfd_open(each))
                opened.callback(os.close, handles[-1])
        command = [sys.executable, "-I", "-S", "-c", _WATCHDOG, *map(str, handles)]
        watchdog = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=handles, start_new_session=True
        )
    with watchdog:
        try:
            yield
        finally:
            watchdog.kill()
