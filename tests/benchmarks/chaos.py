"""Kills and freezes a real run's processes at random, and then audits what it stored.

    python -m tests.benchmarks.chaos FOLDER [--kills 64] [--seed 0] [--checkpoint-every 7] [--nodes]

With --nodes the actors run on a Ray node that sees no run directory, which dies and freezes too.
The seed decides what is killed and how long after what; the machine decides what that interrupts.
It exits with 1 if anything is lost, trained twice or left running. Only its own descendants die.
"""

import argparse
import ctypes
import json
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import psutil
import ray
from transformers.utils import logging

from cluster.connection import private_ray
from rollouts.analysis.status import status_json
from rollouts.base.errors import InputError
from rollouts.base.seeds import derive_seed
from rollouts.runs import read_batches, read_trajectories
from rollouts.store.run_dir import RunDir
from rollouts.tasks.task_file import TaskFile, read_tasks
from tests import tiny
from tests.benchmarks.chain_env import chain_of
from tests.cluster.nodes import extra_node

HERE = Path(__file__).parent
ROLLOVER = [sys.executable, str(HERE.parents[1] / "launch.py")]
CONFIG = """
updates = 1000000
model.name = "./model"
sampling.max_turn_tokens = 16
schedule = {{ groups_per_update = 2, group_size = 3, release_age = 2, placement = "{placement}" }}
kv = {{ across_updates = "recompute", restore = "always", device_bytes = {device_bytes} }}
train = {{ learning_rate = 1e-4, {checkpoints} }}
cluster.silence_s = {silence_s}
tasks = [
    {{ file = "tasks.jsonl", env = "{here}/chain_env.py:Chain" }},
    {{ file = "tasks.jsonl", env = "{here}/chain_env.py:SavedChain" }},
    {{ graph = "graph", weight = 0.5, mix.types.navigate = 1 }},
]
"""
ACTORS = {
    "engine": "ray::EngineActor",
    "episode worker": "ray::EpisodeActor",
    "environment host": "rollouts.envs.user.host",
    "synthesis worker": "ray::SynthesisActor",
    "KV pool": "ray::PoolActor",
    "trainer": "ray::TrainerActor",
}
EVERYTHING, DRIVER, STARTING = "whole tree", "driver alone", "driver alone, while it starts"
DECK = [*ACTORS, EVERYTHING, DRIVER, STARTING]
FROZEN = {f"frozen {each}": each for each in ("engine", "episode worker", "KV pool", "trainer")}
NODE, FROZEN_NODE = "node", "frozen node"
NODES_DECK = [*ACTORS, *FROZEN, EVERYTHING, NODE, FROZEN_NODE]
PATIENCE_S = 300
ORPHAN_PATIENCE_S = 20
PR_SET_CHILD_SUBREAPER = 36


def descendants():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def titled(text):
    found = []
    for process in descendants():
        with suppress(psutil.NoSuchProcess):
            if text in " ".join(process.cmdline()):
                found.append(process)
    return found


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Chaos:
    def __init__(self, folder, seed, checkpoint_every, has_nodes):
        self.folder, self.run_dir, self.rng = folder, folder / "hidden/run", random.Random(seed)
        self.run_dir.parent.mkdir()
        self.has_nodes, self.ray, self.node, self.address = (
            has_nodes,
            ExitStack(),
            ExitStack(),
            None,
        )
        self.driver, self.seen, self.kills = None, {}, Counter()
        tiny.save_model(folder / "model")
        tiny.save_graph(folder / "graph")
        witness = str(folder / "witness.jsonl")
        rows = [
            {"id": f"task-{turns}", "turns": turns, "wait_s": 0.15, "witness": witness}
            for turns in (1, 2, 3, 5, 12)
        ]
        (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
        placement = ("colocated", "disaggregated")[seed % 2]
        rare = f"checkpoint_every = {checkpoint_every}"
        text = CONFIG.format(
            **{"here": HERE, "placement": placement, "device_bytes": 1024 * tiny.TOKEN_BYTES},
            checkpoints=rare if checkpoint_every else 'keep_checkpoints = "all"',
            silence_s=6 if checkpoint_every else 300,
        )
        (folder / "run.toml").write_text(text)

    def status(self):
        with suppress(InputError):
            return json.loads(status_json(RunDir(self.run_dir)))
        return None

    def launch(self, *options):
        words = ["run", self.folder / "run.toml", "--run-dir"] if not self.status() else ["resume"]
        if self.has_nodes:
            self.address = self.ray.enter_context(private_ray(num_cpus=0))
            self.replace_node()
            options += ("--address", self.address)
        with (self.folder / "log").open("a") as log:
            command = [*ROLLOVER, *words, self.run_dir, *options]
            self.driver = subprocess.Popen(command, stdout=log, stderr=log)

    def replace_node(self):
        """Without waiting for Ray to notice that the old one has gone."""
        self.node.close()
        self.node.enter_context(extra_node(self.address, self.run_dir.parent, cpus=2))

    def freeze_node(self):
        """Until Ray has declared it dead."""
        [node] = titled("import RayParams")
        for process in [node, *node.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        self.until(lambda: sum(each["Alive"] for each in ray.nodes()) == 1, "its death")

    def until(self, condition, what, patience_s=PATIENCE_S):
        deadline = time.monotonic() + patience_s
        while not (found := condition()):
            assert self.driver is None or self.driver.poll() is None, f"the run ended before {what}"
            assert time.monotonic() < deadline, (
                f"waited in vain for {what}: {[e.name() for e in descendants()]}"
            )
            time.sleep(0.2)
        return found

    def strike(self, victim):
        if victim == STARTING:
            if self.driver:
                self.end(EVERYTHING)
            self.launch()
            time.sleep(self.rng.uniform(0, 12))
            self.end(victim)
            return
        if self.driver is None:
            self.launch()
        version = (self.status() or {"version": 0})["version"]
        self.until(lambda: (self.status() or {"version": 0})["version"] > version, "an update")
        self.remember()
        time.sleep(self.rng.uniform(0, 1.5))
        if (actor := FROZEN.get(victim, victim)) in ACTORS:
            found = self.rng.choice(self.until(lambda: titled(ACTORS[actor]), f"a live {actor}"))
            before = self.status()["replaced"].get(actor, 0)
            with suppress(psutil.NoSuchProcess):
                found.suspend() if victim in FROZEN else found.kill()
            if victim != "environment host":  # an episode worker replaces that one, unseen
                self.until(lambda: self.status()["replaced"].get(actor, 0) > before, "the news")
            self.kills[victim] += 1
        elif victim in (NODE, FROZEN_NODE):
            if victim == FROZEN_NODE:
                self.freeze_node()
            self.replace_node()
            self.kills[victim] += 1
        else:
            self.end(victim)

    def end(self, how):
        assert self.driver.poll() is None, "the run ended by itself"
        if how in (DRIVER, STARTING):
            self.driver.kill()
        if self.has_nodes:  # first, as this process is a client of that Ray too
            self.driver.kill()
            self.stop_ray()
        while how == EVERYTHING and (alive := descendants()):  # one may be starting another
            kill(alive)
        self.driver.wait()
        self.driver = None
        self.until(lambda: not descendants(), "the last orphan to go", ORPHAN_PATIENCE_S)
        self.kills[how] += 1
        self.remember()

    def stop_ray(self):
        self.node.close()
        self.ray.close()

    def remember(self):
        """Whatever was once in the store must still be there."""
        rows = (
            {e.trajectory_id: e for e in read_trajectories(self.run_dir)} if self.status() else {}
        )
        for name, then in self.seen.items():
            now, count = rows[name], len(then.token_ids)
            for column in ("token_ids", "versions", "logprobs"):
                assert getattr(now, column)[:count] == getattr(then, column), f"{name} lost tokens"
            assert then.outcome == "pending" or now == then, f"{name} changed after its outcome"
        self.seen = rows

    def finish(self):
        if self.driver:
            self.end(EVERYTHING)
        self.launch("--set", f"updates={self.status()['version'] + 3}")
        assert self.driver.wait(PATIENCE_S) == 0
        self.stop_ray()
        assert not descendants(), "the finished run left a process"
        self.remember()


def audit(chaos):
    folder, run_dir, rows = chaos.folder, chaos.run_dir, list(chaos.seen.values())
    assert "Traceback" not in (folder / "log").read_text()
    assert len(rows) == chaos.status()["ledger"]["admitted"]
    assert {row.attempts for row in rows} == {1}, "an episode began again from its prompt"
    assert {row.outcome for row in rows} <= {"trained", "no_signal", "pending"}

    batches = list(read_batches(run_dir))
    used = Counter(row.trajectory_id for batch in batches for row in batch.trajectories)
    assert set(used.values()) == {1}, "a trajectory was trained twice"
    assert all(row.trajectory_id in used for row in rows if row.outcome == "trained")

    chains = [(row, chain_of(row)) for row in rows if row.source != "graph"]
    stored = {link for _, chain in chains for link in chain}
    tips = {chain[-1] for row, chain in chains if chain and row.outcome == "pending"}
    steps = [json.loads(line) for line in (folder / "witness.jsonl").read_text().splitlines()]
    assert all(after in stored or before in tips for before, after in steps), "a turn was lost"

    for number, source in enumerate(("tasks.jsonl", "tasks.jsonl#1")):
        order = TaskFile(read_tasks(folder / "tasks.jsonl"), derive_seed(0, "order", number))
        groups = {int(row.group_id[1:]): row.task_id for row in rows if row.source == source}
        drawn = [groups[group] for group in sorted(groups)]
        assert drawn == [order.task(n).id for n in range(len(drawn))], "a task was skipped"

    subprocess.run([*ROLLOVER, "replay", run_dir], check=True)
    command = [*ROLLOVER, "replay", run_dir, "--train", "--run-dir", folder / "again"]
    lines = subprocess.check_output([*command, '--set=train.keep_checkpoints="all"'], text=True)
    same = [line for line in lines.splitlines() if "the same weights" in line]
    assert len(same) == len([*run_dir.glob("checkpoints/v*")]) - 1, "weights and ledger disagree"
    assert same[-1].startswith(f"update {len(batches)}/")
    stored_rows = list(map(msgspec.structs.asdict, rows))
    assert max(tiny.logprob_gaps(folder / "again", stored_rows, 1.0)) < 1e-3
    print(f"{chaos.kills.total()} kills: {dict(chaos.kills)}")
    print(f"{len(rows)} trajectories and {len(batches)} updates: none lost, none trained twice")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kills", type=int, default=64, help="at least this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint-every", type=int, help="this also freezes actors")
    parser.add_argument("--nodes", action="store_true")
    options = parser.parse_args()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay our descendants
    logging.disable_progress_bar()
    options.folder.mkdir(parents=True)
    chaos, deck = (
        Chaos(options.folder.resolve(), options.seed, options.checkpoint_every, options.nodes),
        [],
    )
    victims = NODES_DECK if options.nodes else DECK + [*FROZEN] * bool(options.checkpoint_every)
    try:
        for _ in range(options.kills):
            deck = deck or chaos.rng.sample(victims, len(victims))
            print(f"next to die: {deck[-1]}", flush=True)
            chaos.strike(deck.pop())
        chaos.finish()
    finally:
        if chaos.driver:
            chaos.driver.kill()
        chaos.stop_ray()
        kill(descendants())
    audit(chaos)


if __name__ == "__main__":
    main()
