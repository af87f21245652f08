"""Gives a config to the `rollover` command, as a user would."""

import json
import subprocess
import sys
from pathlib import Path

from rollouts.analysis.status import status_json
from rollouts.store.run_dir import RunDir

HERE = Path(__file__).resolve().parent


def rollover(command, config, run_dir, *settings, seconds=None):
    """Returns the status, stopping the run after `seconds`. One that is there is not made again."""
    if not run_dir.exists():
        words = [command, config, "--run-dir", run_dir, *(f"--set={each}" for each in settings)]
        with (
            run_dir.with_name(f"{run_dir.name}.log").open("w") as log,
            subprocess.Popen([sys.executable, "-m", "launch", *words], stdout=log) as process,
        ):
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                process.terminate()
    return json.loads(status_json(RunDir(run_dir)))
