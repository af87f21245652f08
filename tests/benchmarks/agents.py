"""Each example of an agent or environment, with a real model: killed in mid-episode, and resumed.

    python -m tests.benchmarks.agents FOLDER [NAME...]

It needs `make install-slow`. It exits with 1 if a stored token is lost, or a run does not finish.
"""

import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil

from rollouts.runs import read_trajectories
from tests.benchmarks.chaos import kill
from tests.benchmarks.engine import MODEL
from tests.packages.test_real_packages import AGENTS, VERIFIERS, in_its_environment, openenv_server
from tests.project import ROOT, Project

AGENT_NAMES = ("mini_swe_agent", "openai_agents", "anthropic")
TOKENS_AT_KILL = 60
SETTINGS = ("schedule.policy=sync", "sampling.max_turns=3")
# A small model solves few of these tasks, and equal rewards would make no update. So the baseline
# is a constant.
ADVANTAGE = "def advantage(reward, others):\n    return reward - 0.5\n"


def settings_of(name, folder, stack):
    if name == "openenv":
        subprocess.run(
            [AGENTS / "openenv", "init", "echo"], cwd=folder, capture_output=True, check=True
        )
        app = folder / "echo/server/app.py"
        app.write_text(app.read_text().replace("max_concurrent_envs=1", "max_concurrent_envs=8"))
        return [stack.enter_context(openenv_server(folder / "echo", "server.app:app"))[1]]
    if name in AGENT_NAMES:
        return [in_its_environment(name)]
    return [f"tasks.0.python={VERIFIERS}"] * (name == "verifiers")


def tokens_of(row):
    return [
        (token, own)
        for token, own in zip(row.token_ids, row.logprobs, strict=True)
        if own is not None
    ]


def run(name, folder):
    folder.mkdir(parents=True)
    project = Project(folder, MODEL)
    project.config = (
        ROOT / "examples" / (f"agents/{name}.toml" if name in AGENT_NAMES else f"{name}/run.toml")
    )
    with ExitStack() as stack:
        (folder / "baseline.py").write_text(ADVANTAGE)
        advantage = f"train.advantage={folder}/baseline.py:advantage"
        command = project.run_command(*SETTINGS, advantage, *settings_of(name, folder, stack))
        driver = psutil.Popen(command, stdout=subprocess.DEVNULL)
        project.until(driver, lambda status: status["sampled_tokens"] >= TOKENS_AT_KILL)
        kill([driver, *driver.children(recursive=True)])
        driver.wait()
        time.sleep(1)
        before = {e.trajectory_id: tokens_of(e) for e in read_trajectories(project.run_dir)}
        project.resume()
    rows = [*read_trajectories(project.run_dir)]
    lost = sum(
        tokens_of(e)[: len(own)] != own for e in rows if (own := before.get(e.trajectory_id))
    )
    status = project.status()
    print(
        f"| {name} | {sum(map(len, before.values()))} | {lost} | {status['ledger']['trained']} | "
        f"{status['ledger']['failed']} | {status['version']} | "
        f"{Counter(note for each in rows for note in each.notes or ()) or ''}",
        flush=True,
    )
    return not lost and status["version"] == 1


if __name__ == "__main__":
    names = sys.argv[2:] or [*AGENT_NAMES, "harbor", "openenv", "verifiers", "mcp"]
    print(
        "| example | tokens at the kill | trajectories that lost any | trained | failed |",
        "version | notes |",
    )
    results = [run(each, Path(sys.argv[1], each).resolve()) for each in names]
    sys.exit(not all(results))
