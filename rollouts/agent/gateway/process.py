"""An outside agent's process, for one episode. Its process group ends with the worker."""

import asyncio
import math
import os
import re
import signal
import socket
import stat
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

from rollouts.agent.gateway.confinement import GATEWAY_PORT, Confinement, listening_socket
from rollouts.agent.gateway.rows import row_for_agent
from rollouts.agent.gateway.server import EpisodeEndpoint, Gateway
from rollouts.agent.gateway.wire import MODEL
from rollouts.base.child_output import piped_to
from rollouts.base.scratch import scratch_folder
from rollouts.base.tether import search_path, tethered
from rollouts.config.sources.files import AgentSource
from rollouts.sandbox.protocol import PathError, path_parts
from rollouts.sandbox.tree import remove_tree
from rollouts.types.problems import Problem
from rollouts.types.tasks import EnvError, FinalError

QUOTED_BYTES = 500
MAX_REWARD_BYTES = 2**24
_ALWAYS_INHERITED = ("LANG", "LC_*", "TZ")
_FOR_KNOWN_AGENTS = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "MSWEA_CONFIGURED": "true",
    "MSWEA_MODEL_NAME": f"openai/{MODEL}",
    "OPENAI_DEFAULT_MODEL": MODEL,
    "ANTHROPIC_MODEL": MODEL,
}
"""Without these they call their makers, ask questions, or stop at a model that has no price."""


class AgentProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        endpoint: EpisodeEndpoint,
        folder: Path,
        printed: Callable[[], bytes],
    ) -> None:
        self.endpoint, self.exited = endpoint, asyncio.ensure_future(process.wait())
        self._process, self._folder, self._printed = process, folder, printed
        self._is_killed = False

    def reward(self) -> float | None:
        """Returns the sum of the numbers in the agent's reward file, or None if it is empty."""
        text = self.reward_text()
        with suppress(ValueError):
            if math.isfinite(total := sum(map(float, text.split()))):
                return total if text.strip() else None
        raise FinalError(f"no reward: the agent wrote {text[-80:]!r}, not finite numbers")

    def reward_text(self) -> str:
        with suppress(OSError), (self._folder / "reward").open("rb") as file:
            return file.read(MAX_REWARD_BYTES).decode(errors="replace")
        return ""

    def log_tail(self) -> str:
        lines = self._printed().decode(errors="replace").strip().splitlines()
        return f": {lines[-1]}" if lines else ""

    def files(self, max_bytes: int) -> dict[str, bytes]:
        """Reads the regular files in the agent's working folder, without following links."""
        found, work = {}, self._folder / "work"
        for folder, _, names, descriptor in os.fwalk(work):
            for name in names:
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                with (
                    suppress(OSError),
                    os.fdopen(os.open(name, flags, dir_fd=descriptor), "rb") as file,
                ):
                    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                        data = file.read(max_bytes + 1)
                        found[str(Path(folder, name).relative_to(work))] = data
                        max_bytes -= len(data)
                if max_bytes < 0:
                    raise PathError("they are larger than sandbox.disk_bytes")
        return found

    async def kill(self) -> None:
        if not self._is_killed:
            self._is_killed = True
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        await self._process.wait()


class AgentLauncher:
    """Starts the agents of one source."""

    def __init__(
        self, source: AgentSource, gateway: Gateway, confinement: Confinement | None
    ) -> None:
        self.source, self._gateway, self._confinement = source, gateway, confinement

    @asynccontextmanager
    async def running(
        self, name: str, row: str, problem: Problem, seed: int
    ) -> AsyncIterator[AgentProcess]:
        """Runs one agent. A restart uses the same folder, as agents often put it in prompts."""
        has_own_network = self._confinement and not self._confinement.has_network
        async with AsyncExitStack() as stack:
            endpoint = await self._gateway.open_endpoint(GATEWAY_PORT if has_own_network else None)
            stack.callback(self._gateway.close_endpoint, endpoint)
            folder = stack.enter_context(scratch_folder(name=name))
            stack.callback(remove_tree, folder / "work")  # handles any permissions and depth
            _write_task(folder, row_for_agent(row, self.source), problem)
            ours, theirs = map(stack.enter_context, socket.socketpair())
            with theirs:
                agent = await self._start(endpoint, folder, problem, seed, theirs, stack)
            stack.push_async_callback(agent.kill)
            if has_own_network and (port := await listening_socket(ours)):
                stack.callback((await self._gateway.serve_on(port)).close)
            ours.close()
            yield agent

    async def _start(
        self,
        endpoint: EpisodeEndpoint,
        folder: Path,
        problem: Problem,
        seed: int,
        channel: socket.socket,
        stack: AsyncExitStack,
    ) -> AgentProcess:
        """Starts the agent without a shell, so a prompt stays one argument whatever it holds."""
        prompt = problem.messages[-1].content if problem.messages else ""
        values = {"prompt": prompt, "task": str(folder / "task.json"), "base_url": endpoint.url}
        words = [
            re.sub(r"\{(prompt|task|base_url)\}", lambda found: values[found[1]], each)
            for each in self.source.command
        ]
        tail = bytearray()

        def keep(data: bytes) -> None:
            tail[:] = (tail + data)[-QUOTED_BYTES:]

        def printed() -> bytes:
            read_output()
            return bytes(tail)

        output, read_output = stack.enter_context(piped_to(keep))
        tether, ours = os.pipe()
        stack.callback(os.close, ours)
        with ExitStack() as starting:
            starting.callback(os.close, tether)
            before, passed = list[str](), list[int]()
            if self._confinement:
                files = folder / "task.json", [folder / "work", folder / "reward"]
                before, passed = self._confinement.command(*files, channel, starting)
            try:
                process = await asyncio.create_subprocess_exec(
                    *tethered("agent", *before, *words),
                    stdin=tether,
                    stdout=output,
                    stderr=output,
                    pass_fds=passed,
                    cwd=folder / "work",
                    env=self._environment(endpoint, folder, seed),
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                raise EnvError(f"the agent cannot be started: {error}") from error
        return AgentProcess(process, endpoint, folder, printed)

    def _environment(self, endpoint: EpisodeEndpoint, folder: Path, seed: int) -> dict[str, str]:
        patterns = (*_ALWAYS_INHERITED, *self.source.agent_env)
        given = {k: v for k, v in os.environ.items() if any(fnmatchcase(k, e) for e in patterns)}
        direct = (given.get("no_proxy") or given.get("NO_PROXY"), urlsplit(endpoint.url).hostname)
        return {
            **_FOR_KNOWN_AGENTS,
            **given,
            "ANTHROPIC_BASE_URL": endpoint.url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": endpoint.key,
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), endpoint.url),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, direct))),
            **(
                {"HOME": "/tmp", "TMPDIR": "/tmp"}
                if self._confinement
                else {"HOME": str(Path.home())}
            ),
            "OPENAI_API_KEY": endpoint.key,
            "OPENAI_MODEL": MODEL,
            "PATH": search_path(),  # so that `python` is Rollover's own
            "ROLLOVER_TASK": str(folder / "task.json"),
            "ROLLOVER_REWARD": str(folder / "reward"),
            "ROLLOVER_SEED": str(seed),
        }


def _write_task(folder: Path, row: str, problem: Problem) -> None:
    try:
        (folder / "task.json").write_text(row, "utf-8", "backslashreplace")
        (folder / "reward").touch()
        (folder / "work").mkdir()
        for path, data in problem.files.items():
            file = folder.joinpath("work", *path_parts(path))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
    except OSError as error:
        raise EnvError(f"the task's files cannot be written: {error}") from error
