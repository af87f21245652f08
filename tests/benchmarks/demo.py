"""Runs the demo from a wheel, and measures its time and the memory of all its processes.

    python -m tests.benchmarks.demo [--run-dir DIR]

Time and memory are reported, never judged. The exit status is 1 if the demo fails, leaves a
process behind, or does not show what it is there to show.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from tests import installing

SAMPLE_INTERVAL_S = 0.25


def watch(command):
    """Run `command`. Returns its seconds, its peak summed RSS, and the processes it left."""
    began, peak, seen = time.monotonic(), 0, set()
    root = psutil.Popen(command)
    while root.poll() is None:
        total = 0
        with suppress(psutil.NoSuchProcess):
            for process in (root, *root.children(recursive=True)):
                seen.add(process)
                with suppress(psutil.NoSuchProcess):
                    total += process.memory_info().rss
        peak = max(peak, total)
        time.sleep(SAMPLE_INTERVAL_S)
    if root.returncode:
        sys.exit(f"the demo exited with {root.returncode}")
    left = [each for each in seen if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    return time.monotonic() - began, peak, left


def measure(rollover, run_dir):
    seconds, peak, left = watch([rollover, "demo", "--run-dir", str(run_dir)])
    subprocess.run([rollover, "replay", run_dir], check=True)
    status = json.loads(subprocess.check_output([rollover, "status", run_dir, "--json"]))
    rows = pq.read_table(run_dir / "trajectories").to_pylist()
    trained = [row for row in rows if row["outcome"] == "trained"]
    mixed = sum(len(set(row["versions"]) - {None}) > 1 for row in trained)
    restored, early = (status["kv"][f"{each}_bytes"] for each in ("restored", "prefetched"))
    print(f"\n{seconds:.0f} s; peak {peak / 1e9:.2f} GB, as the sum of every process's RSS")
    print(f"{status['version']} updates; {len(left)} processes left")
    print(f"{mixed} of {len(trained)} trained trajectories hold tokens of two or more versions")
    print(f"{restored / 1e6:.0f} MB of KV came back from the pool, {early / 1e6:.0f} MB prefetched")
    if left or status["version"] < 6 or not mixed or not early:
        sys.exit("the demo did not do all that it should")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--run-dir", type=Path, help="keep the run here")
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = (parser.parse_args().run_dir or Path(scratch, "demo")).resolve()
        os.chdir(scratch)
        measure(installing.install(installing.wheel(Path(scratch)), Path(scratch, "venv")), run_dir)
