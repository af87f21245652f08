"""Keeps a private Ray's workers from outliving a driver that is killed.

Ray's node process dies with the driver, and a worker then leaves by itself, but only once that
process has been reaped. In a container with no init, it never is.
"""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
