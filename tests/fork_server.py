"""Starts Ray's workers as forks of a process that has already imported torch and transformers.

Those imports take most of a tiny run's time, and a run makes them in three processes. In place of
Python, Ray starts this file as a client, which hands its arguments, variables and streams to the
server. The client and the fork then end together, whichever is killed.

A fork is not Ray's descendant, has no part in its mounts or its signal mask, and has loaded its
libraries under the server's variables. So a test of any of these must start workers as Ray does.
"""

import gc
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from importlib import import_module

LIBRARIES = [
    "aiohttp",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
]
SOCKET = "ROLLOVER_TESTS_FORK_SERVER"
STREAMS = [0, 1, 2]


@contextmanager
def serving():
    """Yields the variables under which a driver's workers are forks."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        path = f"{folder}/socket"
        with socket.create_server(path, family=socket.AF_UNIX) as listener:
            command = [sys.executable, "-P", __file__, "serve", str(listener.fileno())]
            server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
        with server:
            yield {SOCKET: path, "RAY_RUNTIME_ENV_HOOK": f"{__name__}.with_client"}


def with_client(runtime_env):
    client = [sys.executable, "-I", "-S", __file__, "ask", os.environ[SOCKET]]
    return (runtime_env or {}) | {"py_executable": shlex.join(client)}


def ask(path, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        socket.send_fds(connection, [b"!"], STREAMS)
        request = json.dumps([arguments, dict(os.environ), os.path.realpath(".")])
        connection.sendall(f"{request}\n".encode())
        connection.recv(1)  # until the fork ends


def serve(descriptor):
    gc.disable()
    for name in LIBRARIES:
        import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no fork stays as a zombie
    with socket.socket(fileno=int(descriptor)) as listener:
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                break
            connection.close()
        else:
            os._exit(0)  # the tests have ended
    _become_worker(connection)


def _become_worker(connection):
    def end_with_client():
        connection.recv(1)
        os._exit(1)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for theirs, ours in zip(socket.recv_fds(connection, 1, len(STREAMS))[1], STREAMS, strict=True):
        os.dup2(theirs, ours)
        os.close(theirs)
    sys.argv, variables, folder = json.loads(connection.makefile().readline())
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    threading.Thread(target=end_with_client, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    {"ask": ask, "serve": serve}[sys.argv[1]](*sys.argv[2:])
