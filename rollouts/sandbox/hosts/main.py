"""The entry point of every host process."""

import os
import pkgutil
import signal
import socket
import subprocess
import sys

from rollouts.base.user_code import pin
from rollouts.sandbox.hosts.wire import HostResult, frame, receive_code
from rollouts.types.messages import as_text
from rollouts.types.tasks import EnvError


def main() -> None:
    descriptor, server, code = sys.argv[1:]
    del sys.argv[1:]  # users' modules may parse it
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # or subprocesses inherit Ray's signal mask
    _end_with_parent()
    pin(receive_code(channel))
    try:
        pkgutil.resolve_name(server)(channel, code)
    except EnvError as error:  # the code does not load
        channel.sendall(frame(HostResult(0, error=as_text(str(error)))))


def _end_with_parent() -> None:
    """Once the parent's pipe closes, kill this process group: the host, and what hooks started.

    A separate process does the killing, as this one may be stuck in a hook, or already dead.
    """
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
