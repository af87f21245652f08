"""An outside agent's process, for one episode. It and its children end with the worker."""

import asyncio
import math
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from rollouts.envs.protocol import EnvError, FinalError
from rollouts.gateway.server import Line
from rollouts.gateway.wire import MODEL
from rollouts.scratch import scratch_folder

QUOTED_BYTES = 500
_UNTIL_STDIN_CLOSES = 'exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) & exec "$@" 3<&-'


@dataclass(frozen=True)
class AgentProcess:
    exited: asyncio.Future[int]
    folder: Path

    def reward(self) -> float | None:
        """The sum of the numbers in its reward file so far. None if there are none."""
        text = (
            (self.folder / "reward").read_text(errors="replace")
            if (self.folder / "reward").is_file()
            else ""
        )
        with suppress(ValueError):
            if math.isfinite(total := sum(map(float, text.split()))):
                return total if text.strip() else None
        raise FinalError(f"no reward: the agent wrote {text[-80:]!r}, not finite numbers")

    def last_words(self) -> str:
        with (self.folder / "log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - QUOTED_BYTES))
            lines = log.read().decode(errors="replace").strip().splitlines()
        return f": {lines[-1]}" if lines else ""


@asynccontextmanager
async def running_agent(
    command: Sequence[str], line: Line, row: str, prompt: str, seed: int
) -> AsyncIterator[AgentProcess]:
    """No shell reads the command, so a prompt stays one word, whatever is in it."""
    with scratch_folder() as folder:
        (folder / "task.json").write_text(row, errors="backslashreplace")
        (folder / "work").mkdir()
        values = {"prompt": prompt, "task": str(folder / "task.json"), "base_url": line.url}
        words = [re.sub(r"\{(prompt|task|base_url)\}", lambda m: values[m[1]], e) for e in command]
        theirs, ours = os.pipe()
        process = None
        try:
            with (folder / "log").open("wb") as log:
                try:
                    process = await asyncio.create_subprocess_exec(
                        *("/bin/sh", "-c", _UNTIL_STDIN_CLOSES, "agent", *words),
                        stdin=theirs,
                        stdout=log,
                        stderr=log,
                        cwd=folder / "work",
                        env=_environment(line, folder, seed),
                        start_new_session=True,
                    )
                except (OSError, ValueError) as error:
                    raise EnvError(f"the agent cannot be started: {error}") from error
            yield AgentProcess(asyncio.ensure_future(process.wait()), folder)
        finally:
            os.close(theirs)
            os.close(ours)
            if process:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()


def search_path() -> str:
    """So that `python` is Rollover's own."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def _environment(line: Line, folder: Path, seed: int) -> dict[str, str]:
    direct = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), urlsplit(line.url).hostname)
    return {
        **os.environ,
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), line.url),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, direct))),
        "OPENAI_API_KEY": line.key,
        "OPENAI_MODEL": MODEL,
        "PATH": search_path(),
        "ROLLOVER_TASK": str(folder / "task.json"),
        "ROLLOVER_REWARD": str(folder / "reward"),
        "ROLLOVER_SEED": str(seed),
    }
