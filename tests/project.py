"""A user's project, driven through the command line."""

import io
import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import pytest

import launch
from rollouts.analysis.status import status_json
from rollouts.runs import InputError, read_trajectories
from rollouts.store.run_dir import RunDir
from tests.benchmarks.chain_env import chain_of

ROOT = Path(__file__).parents[1]
ROWS = [{"id": f"task-{turns}", "turns": turns} for turns in (1, 1, 2, 3, 8)]


class Project:
    """A user's folder, with a config and a task file, and the command line."""

    def __init__(self, folder, model):
        self.folder, self.run_dir = folder, folder / "run"
        self.config = folder / "run.toml"
        self.config.write_text(
            f"""
            updates = 4
            model.name = "{model}"
            sampling.max_turn_tokens = 12
            kv.restore = "always"
            schedule = {{ groups_per_update = 2, group_size = 3, release_age = 1 }}
            train = {{ learning_rate = 3e-3, keep_checkpoints = "all" }}
            tasks = [{{ file = "tasks.jsonl", env = "{ROOT}/tests/cluster/envs.py:Letters" }}]
            """
        )
        self.write_tasks(ROWS)

    def write_tasks(self, rows):
        (self.folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def command(self, *words):
        return [sys.executable, str(ROOT / "launch.py"), *map(str, words)]

    def run_command(self, *settings, address=None):
        options = [word for setting in settings for word in ("--set", setting)]
        options += ["--address", address] if address else []
        return self.command("run", self.config, "--run-dir", self.run_dir, *options)

    def resume_command(self, *settings, address=None):
        return self.command("resume", *self.run_command(*settings, address=address)[5:])

    def run(self, *settings, address=None, code=0):
        return self.finish(self.run_command(*settings, address=address), code)

    def resume(self, *settings, address=None, code=0):
        return self.finish(self.resume_command(*settings, address=address), code)

    def finish(self, command, code=0):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stdout + done.stderr
        return done

    def output(self, *words):
        """Of a command that starts no Ray."""
        code, printed = in_process(*words)
        assert code == 0, printed
        return printed

    def status(self):
        code, printed = in_process("status", self.run_dir, "--json")
        return json.loads(printed) if code == 0 else None

    def use_chains(self, kind="Chain"):
        """Episodes that take a while, and that show any step that was lost or made twice."""
        shutil.copy(ROOT / "tests/benchmarks/chain_env.py", self.folder)
        text = self.config.read_text()
        self.config.write_text(re.sub(r'env = ".*"', f'env = "chain_env.py:{kind}"', text))
        self.write_tasks([row | {"wait_s": 0.05} for row in ROWS])

    def until(self, driver, condition):
        """Until `condition` holds of the run's status, which is returned."""
        for _ in range(2800):
            with suppress(InputError):
                if condition(status := json.loads(status_json(RunDir(self.run_dir)))):
                    return status
            assert driver.poll() is None, "the run ended by itself"
            time.sleep(0.1)
        pytest.fail("the run made no progress")

    def check_whole(self, on_one_cpu=True):
        """Nothing began again, skipped a step, or disagrees with the weights."""
        assert {row["attempts"] for row in self.rows()} == {1}
        assert max(len(chain_of(row)) for row in read_trajectories(self.run_dir)) > 3
        again = self.output("replay", self.run_dir, "--train", "--run-dir", self.folder / "again")
        losses = re.findall(r"loss (\S+) \((\S+) in the run", again)
        assert [float(now) - float(then) for now, then in losses] == pytest.approx(
            [0] * self.status()["version"], abs=5e-3
        )
        assert "the same weights" in again.splitlines()[-2] or not on_one_cpu

    def rows(self):
        """Every trajectory, once the run has replayed and its ledger has matched them."""
        out = self.folder / "out.jsonl"
        self.output("replay", self.run_dir)
        self.output("export", self.run_dir, "--out", out)
        rows = [json.loads(line) for line in out.read_bytes().splitlines()]
        assert len({row["trajectory_id"] for row in rows}) == self.status()["ledger"]["admitted"]
        return rows


def in_process(*words):
    """A command's exit status and output. The signal handlers and torch's threads stay ours."""
    import torch

    threads = torch.get_num_threads()
    with patch.object(launch, "_stop_on_signals"), redirect_stdout(io.StringIO()) as printed:
        try:
            return launch.main(list(map(str, words))), printed.getvalue()
        finally:
            torch.set_num_threads(threads)


def contents(folder):
    """Every byte under a folder, to show that nothing there has changed."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
