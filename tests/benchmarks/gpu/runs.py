"""Whole runs of a workload, through the command line, with default sizes."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, median

from msgspec.msgpack import decode

from rollouts.scheduler.commands import Command, StartUpdate
from rollouts.scheduler.events import Event, TokensSampled
from rollouts.simulator.policies import POLICIES, simulate
from rollouts.simulator.setup import load_scenario
from rollouts.store.reader import read_run
from rollouts.store.run_dir import RunDir
from tests.benchmarks.real import write_tasks

TOKEN_FACTOR, WAIT_FACTOR = 16, 100
CONFIG = """
updates = {updates}
model.name = {model}
sampling = {{ max_turn_tokens = 100000, max_tokens = 100000, max_turns = 100000 }}
schedule = {{ groups_per_update = 8, group_size = 4, policy = "{policy}" }}
train.keep_checkpoints = 1
tasks = [{{ file = "tasks.jsonl", env = "{here}/episode_env.py:Reenactment" }}]
"""
BUSY = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]


def hand_overs(journal, updates):
    """Until the first token of each version is stored, from the earliest that its step can end."""
    stepped = {}
    for entry in journal:
        for each in decode(entry.commands, type=list[Command]):
            if isinstance(each, StartUpdate):
                stepped[each.version + 1] = entry.time + updates[each.version].train_s
        event = decode(entry.event, type=Event)
        if isinstance(event, TokensSampled) and event.version in stepped:
            yield entry.time - stepped.pop(event.version)


def run(policy="rollover", *, rig):
    if not rig.options.episodes:
        raise SystemExit("--episodes: name a workload file")
    folder, shrink = rig.options.folder, 16 if rig.options.rehearse else 1
    model, here = json.dumps(str(rig.model("1.7B").resolve())), Path(__file__).resolve().parents[1]
    write_tasks(rig.options.episodes, folder, TOKEN_FACTOR * shrink, WAIT_FACTOR * shrink)
    text = CONFIG.format(updates=3 if shrink > 1 else 12, model=model, policy=policy, here=here)
    (folder / "run.toml").write_text(text)
    shutil.rmtree(run_dir := folder / policy, ignore_errors=True)
    command = [sys.executable, "-m", "launch", "run", folder / "run.toml", "--run-dir", run_dir]
    busy = []
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            share = int(subprocess.check_output(BUSY)) / 100 if rig.device.type == "cuda" else 0
            busy.append((time.time(), share))
            time.sleep(0.2)
    assert not process.returncode
    with read_run(RunDir(run_dir)) as view:
        status, updates, journal = view.status(), view.updates(), [e for _, e in view.journal()]
    began, gaps = journal[0].time, [*hand_overs(journal, updates)]  # it begins after set-up
    seconds = updates[-1].elapsed_s - status.setup_s
    shutil.rmtree(run_dir / "optimizer")
    shutil.rmtree(run_dir / "checkpoints")  # for the room
    scenario = load_scenario(str(run_dir))
    print(
        f"{policy}: goodput {status.goodput:,.0f} over {seconds:.0f} s; the GPU was busy "
        f"{fmean(share for at, share in busy if began <= at <= began + seconds):.0%} of them",
        f"from an optimizer's step to the next token: at most {median(gaps):.2f} s at the median, "
        f"and {max(gaps):.2f} s at worst",
        *(f"predicted for {e}: {simulate(scenario, e).goodput:,.0f}" for e in POLICIES),
        sep="\n",
    )
