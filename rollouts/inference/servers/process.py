"""Starts a server on loopback. It and its own children end with this process, however that ends."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from rollouts.base.tether import search_path, tethered
from rollouts.inference.servers.http import Http, ServerError

START_TIMEOUT_S = 3600.0
_LOG_LINES = 15
_MEASURE_TIMEOUT_S = 300.0


class ServerProcess(NamedTuple):
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    async def wait_until_up(self, http: Http) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(START_TIMEOUT_S):
                while self.process.poll() is None:
                    with suppress(ServerError):
                        if await http.has_route("/health"):
                            return
                    await asyncio.sleep(0.5)
        raise ServerError("did not start")

    def log_tail(self) -> str:
        """The last lines of the server's log, preceded by its first error, often the cause."""
        size = os.fstat(self.log.fileno()).st_size
        text = os.pread(self.log.fileno(), 2**17, max(0, size - 2**17)).decode(errors="replace")
        lines = [line[:300] for line in text.splitlines()]
        cause = [
            line for line in lines[:-_LOG_LINES] if "Error: " in line and "WARNING" not in line
        ][:1]
        return "\n".join(cause + lines[-_LOG_LINES:])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


async def free_gpu_fraction(python: str | None) -> float:
    """The fraction of the GPU's memory that is free, as a server's interpreter sees it."""
    command = [python or sys.executable, "-c", "import torch; print(*torch.cuda.mem_get_info())"]
    try:
        output = await asyncio.to_thread(
            subprocess.check_output, command, stderr=subprocess.DEVNULL, timeout=_MEASURE_TIMEOUT_S
        )
        free, total = map(int, output.split()[-2:])
    except (OSError, ValueError, subprocess.SubprocessError):
        return 1.0  # the server will fail too, and say why
    return max(free, 1) / total


@contextmanager
def server_process(
    python: str | None, arguments: Sequence[str], variables: Mapping[str, str]
) -> Iterator[ServerProcess]:
    python = python or sys.executable
    path = search_path(python)
    with (
        TemporaryFile() as log,
        subprocess.Popen(
            tethered("sh", python, *arguments),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env={"GLOO_SOCKET_IFNAME": "lo", **os.environ, **variables, "PATH": path},
            start_new_session=True,
        ) as process,
    ):
        yield ServerProcess(process, log)
