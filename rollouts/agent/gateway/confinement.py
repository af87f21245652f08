"""Confines an outside agent with bubblewrap.

The agent sees its folder, the files named in its command, the modules that those import, its
interpreter, and `sandbox.mounts`. Unless `sandbox.network` is set, it has a network namespace of
its own, in which only the gateway listens.
"""

import asyncio
import os
import shutil
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rollouts.base.tether import search_path
from rollouts.config.code_versions import read_with_imports
from rollouts.config.schema import SandboxConfig
from rollouts.sandbox.bubblewrap import service_command
from rollouts.sandbox.mounts import installation_of, system_mounts

GATEWAY_PORT = 28411
"""The gateway's port inside the agent's own network namespace."""
_NETWORK_FILES = ("resolv.conf", "nsswitch.conf", "hosts", "ssl/certs", "pki/tls/certs")
_HAND_OUT_A_PORT = f"""
import os, signal, socket, sys
with socket.socket(fileno=int(sys.argv[1])) as channel:
    with socket.create_server(("127.0.0.1", {GATEWAY_PORT}), backlog=4096) as server:
        socket.send_fds(channel, [b"1"], [server.fileno()])
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
os.execvp(sys.argv[2], sys.argv[2:])
"""


class Confinement:
    """The bubblewrap mounts and command line for the agents of one source."""

    def __init__(
        self, command: Sequence[str], config: SandboxConfig, hidden: Sequence[str]
    ) -> None:
        self.has_network, self._tmp_bytes = config.network, config.memory_bytes // 4
        program = shutil.which(command[0], path=search_path())
        values = (word.partition("=")[2] if word.startswith("-") else word for word in command[1:])
        paths = [
            *(installation_of(Path(program).absolute()) if program else ()),
            *(each for each in values if _may_be_mounted(each)),
            *(
                file
                for each in command
                if each.endswith(".py") and _may_be_mounted(each)
                for file in read_with_imports(Path(each))
            ),
            *config.mounts,
            *(f"/etc/{name}" for name in _NETWORK_FILES if config.network),
        ]
        mounts = system_mounts(paths, hidden, os.getuid(), os.getgid())
        unhidden = {
            k: v for k, v in mounts.files.items() if k != "/etc/hosts" or not config.network
        }
        self._mounts = mounts._replace(files=unhidden)

    def command(
        self, readable: Path, writable: Sequence[Path], channel: socket.socket, stack: ExitStack
    ) -> tuple[list[str], list[int]]:
        """Returns the prefix for the agent's command, and the file descriptors to pass to it.

        Without the host's network, the sandbox sends back a listening socket through `channel`.
        """
        mounts = self._mounts._replace(bound={**self._mounts.bound, str(readable): str(readable)})
        words, passed = service_command(mounts, writable, self.has_network, self._tmp_bytes, stack)
        if self.has_network:
            return words, passed
        boot = [sys.executable, "-IS", "-c", _HAND_OUT_A_PORT, str(channel.fileno())]
        return [*words, *boot], [*passed, channel.fileno()]


async def listening_socket(channel: socket.socket) -> socket.socket | None:
    """Receives the sandbox's listening socket. Returns None if it exits without sending one."""
    loop, has_data = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(channel, has_data.set)
    try:
        await has_data.wait()
    finally:
        loop.remove_reader(channel)
    descriptors = socket.recv_fds(channel, 1, 1)[1]
    for each in descriptors:
        os.set_inheritable(each, False)
    return socket.socket(fileno=descriptors[0]) if descriptors else None


def _may_be_mounted(word: str) -> bool:
    """Whether to mount this path. A top folder such as "/tmp" would expose much of the host."""
    path = Path(os.path.normpath(word))
    is_special = path.parts[1:2] in (("dev",), ("proc",), ("sys",))
    is_deep = len(path.parts) > 2 and path != Path.home()
    is_there = os.access(path, os.F_OK)  # does not raise, however long the word is
    return path.is_absolute() and is_there and not is_special and (is_deep or path.is_file())
