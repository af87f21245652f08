"""How long the quick commands take, beside an interpreter that does nothing.

python -m tests.benchmarks.startup RUN_DIR [--program PATH]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

ROUNDS = 15
CONFIG = Path(__file__).parents[2] / "examples/guess/run.toml"

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("run_dir")
    parser.add_argument("--program", default=Path(sys.executable).with_name("rollover"))
    options = parser.parse_args()
    commands = {
        "python -c pass": [sys.executable, "-c", "pass"],
        "--help": [options.program, "--help"],
        "status": [options.program, "status", options.run_dir],
        "check": [options.program, "check", CONFIG],
    }
    seconds = {name: [] for name in commands}
    for _ in range(ROUNDS):
        for name, command in commands.items():
            began = time.monotonic()
            subprocess.run(command, check=True, capture_output=True)
            seconds[name].append(time.monotonic() - began)
    for name, times in seconds.items():
        print(f"{name}: {median(times):.2f} s, and {max(times):.2f} s at most")
