"""An outside agent's process, for one episode. Its process group ends with the worker."""

import asyncio
import math
import os
import re
import signal
import stat
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from rollouts.envs.problems import Problem
from rollouts.envs.protocol import EnvError, FinalError
from rollouts.gateway.server import Line
from rollouts.gateway.wire import MODEL
from rollouts.sandbox.protocol import path_parts
from rollouts.scratch import scratch_folder
from rollouts.tether import search_path, tethered

QUOTED_BYTES = 500


@dataclass(frozen=True)
class AgentProcess:
    exited: asyncio.Future[int]
    folder: Path

    def reward(self) -> float | None:
        """The sum of the numbers in its reward file so far. None if there are none."""
        text = self._read("reward", 2**24)
        with suppress(ValueError):
            if math.isfinite(total := sum(map(float, text.split()))):
                return total if text.strip() else None
        raise FinalError(f"no reward: the agent wrote {text[-80:]!r}, not finite numbers")

    def last_words(self) -> str:
        lines = self._read("log", QUOTED_BYTES).strip().splitlines()
        return f": {lines[-1]}" if lines else ""

    def files(self) -> dict[str, bytes]:
        """The plain files in its working folder. No link is followed."""
        found = {}
        for folder, _, names in os.walk(work := self.folder / "work"):
            for path in (Path(folder, each) for each in names):
                with suppress(OSError):
                    if stat.S_ISREG(path.lstat().st_mode):
                        found[str(path.relative_to(work))] = path.read_bytes()
        return found

    def _read(self, name: str, last_bytes: int) -> str:
        with suppress(OSError), (self.folder / name).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - last_bytes))
            return file.read().decode(errors="replace")
        return ""


@asynccontextmanager
async def running_agent(
    command: Sequence[str], name: str, line: Line, row: str, problem: Problem, seed: int
) -> AsyncIterator[AgentProcess]:
    """No shell reads the command, so a prompt stays one word, whatever is in it.

    Its folder is the same when it is started again, since agents often tell the model that.
    """
    with scratch_folder(name=name) as folder:
        _write_task(folder, row, problem)
        prompt = problem.messages[-1].content if problem.messages else ""
        values = {"prompt": prompt, "task": str(folder / "task.json"), "base_url": line.url}
        words = [re.sub(r"\{(prompt|task|base_url)\}", lambda m: values[m[1]], e) for e in command]
        theirs, ours = os.pipe()
        process = None
        try:
            with (folder / "log").open("wb") as log:
                try:
                    process = await asyncio.create_subprocess_exec(
                        *tethered("agent", *words),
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


def _write_task(folder: Path, row: str, problem: Problem) -> None:
    try:
        (folder / "task.json").write_text(row, "utf-8", "backslashreplace")
        (folder / "work").mkdir()
        for path, data in problem.files.items():
            file = folder.joinpath("work", *path_parts(path))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
    except OSError as error:
        raise EnvError(f"the task's files cannot be written: {error}") from error


def _environment(line: Line, folder: Path, seed: int) -> dict[str, str]:
    direct = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), urlsplit(line.url).hostname)
    return {
        **os.environ,
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), line.url),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, direct))),
        "OPENAI_API_KEY": line.key,
        "OPENAI_MODEL": MODEL,
        "PATH": search_path(),  # so that `python` is Rollover's own
        "ROLLOVER_TASK": str(folder / "task.json"),
        "ROLLOVER_REWARD": str(folder / "reward"),
        "ROLLOVER_SEED": str(seed),
    }
