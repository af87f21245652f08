"""Turns a second through the whole Ray path; then restoring and exporting the run that this leaves.

    python -m tests.benchmarks.throughput FOLDER [--updates 20]

Ray, synthesis, the scheduler, the episode worker, the built-in environment, the journal and the
Parquet files are real. The engine, the trainer and the tokenizer are stand-ins that cost nothing.
"""

import argparse
import asyncio
import random
import subprocess
import sys
import time
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean
from string import ascii_lowercase

import msgspec

from cluster.run import Runner
from rollouts.config.file import load_config
from rollouts.driver.preparation import prepare_resumption, prepare_start
from rollouts.scheduler import commands, events
from rollouts.store.claims import claim_new
from rollouts.store.reader import read_run
from tests.benchmarks.free_actors import FREE, LINKS, TURN_TOKENS
from tests.sites import serve, survey

ROLLOVER = [sys.executable, str(Path(__file__).parents[2] / "launch.py")]
CONFIG = """
updates = {updates}
model.name = "./model"
schedule = {{ groups_per_update = {groups}, group_size = 16, placement = "disaggregated" }}
tasks = [{{ graph = "graph", mix.types.navigate = 1 }}]
"""
PEAK = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); \
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"


def site():
    """Four links a page, four levels deep."""
    rng, pages = random.Random(0), {}
    for route in (each for depth in range(5) for each in product(LINKS, repeat=depth)):
        path = "".join(f"/{label}" for label in route)
        text = " ".join("".join(rng.sample(ascii_lowercase, 6)) for _ in range(6))
        links = "".join(f'<li><a href="{path}/{e}">{e}</a>' for e in LINKS if len(route) < 4)
        pages[path or "/"] = f"<h1>page{len(pages)}</h1><p>{text}</p><ul>{links}</ul>"
    return pages


def report_turns(run_dir):
    event, decided = map(msgspec.msgpack.Decoder, (events.Event, list[commands.Command]))
    running, history = 0, []
    with read_run(run_dir) as view:
        status = view.status()
        for _, entry in view.journal():
            running -= isinstance(event.decode(entry.event), events.TrajectoryFinished)
            starts = (
                isinstance(e, commands.StartTrajectory) for e in decided.decode(entry.commands)
            )
            running += sum(starts)
            history.append((entry.time, running))
    seconds, turns = history[-1][0] - history[0][0], status.sampled_tokens // TURN_TOKENS
    spans = pairwise(history)
    mean = fmean(*zip(*((live, after - at) for (at, live), (after, _) in spans), strict=True))
    print(f"{turns:,} turns in {seconds:.0f} s: {turns / seconds:,.0f} a second")
    print(f"live episodes: {mean:,.0f} on average, {max(live for _, live in history):,} at most")
    print(f"{status.ledger.admitted - status.ledger.pending:,} trajectories have an outcome")


def report_store(run_dir, folder):
    began = time.monotonic()
    prepare_resumption(run_dir, ["updates=1000"])
    print(f"checked the store and restored the scheduler in {time.monotonic() - began:.2f} s")
    for name in ("all.parquet", "all.jsonl"):
        command = [sys.executable, "-c", PEAK, *ROLLOVER, "export", run_dir.path, "--out"]
        began = time.monotonic()
        peak = int(subprocess.check_output([*command, folder / name]).split()[-1]) * 1024
        print(f"exported {name} in {time.monotonic() - began:.0f} s, within {peak / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--groups", type=int, default=320, help="of 16, in each update")
    options = parser.parse_args()
    folder = options.folder.resolve()
    (folder / "model").mkdir(parents=True)
    (folder / "model/config.json").write_text("{}")
    with serve(site()) as served:
        asyncio.run(survey(folder / "graph", served.url))
    (folder / "run.toml").write_text(CONFIG.format(**vars(options)))
    with claim_new(folder / "run") as run_dir:
        prepared = prepare_start(run_dir, load_config(folder / "run.toml"), folder)
        Runner(run_dir, prepared, cast=FREE).run()
        report_turns(run_dir)
        report_store(run_dir, folder)


if __name__ == "__main__":
    main()
