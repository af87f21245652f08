"""A real run on three Ray nodes that share no files: the bytes that it stages, and its checkpoints.

    python -m tests.benchmarks.data_path.nodes FOLDER [--updates 40]

The trainer and an engine are on the driver's node, and two engines on each of the others. Turns
are short, so that versions come as often as they can.
"""

import argparse
import json
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import psutil

from cluster.checkpointing import Checkpoints
from cluster.connection import private_ray
from cluster.run import Runner
from rollouts.analysis.status import status_json
from rollouts.config.file import load_config
from rollouts.driver.preparation import prepare_start
from rollouts.models.files import model_folder
from rollouts.store.claims import claim_new
from tests.benchmarks.engine import MODEL
from tests.cluster.nodes import extra_node

PARAMETERS = 134_515_008
CONFIG = """
updates = {updates}
model.name = "{model}"
sampling = {{ max_turn_tokens = 4, max_context = 256 }}
schedule = {{ groups_per_update = 1, group_size = 2 }}
engine = {{ count = 6, dtype = "bfloat16", threads = 1 }}
kv = {{ device_bytes = 50_000_000, host_bytes = 0 }}
train.keep_checkpoints = 1
tasks = [{{ file = "tasks.jsonl", env = "{here}/../chain_env.py:Chain" }}]
"""


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--updates", type=int, default=40)
    options = parser.parse_args()
    (hidden := (folder := options.folder.resolve()) / "hidden").mkdir(parents=True)
    (folder / "tasks.jsonl").write_text('{"id": "a", "turns": 1, "wait_s": 0}')
    text = CONFIG.format(
        updates=options.updates, model=model_folder(MODEL), here=Path(__file__).parent
    )
    (folder / "run.toml").write_text(text)
    config, writes, write = load_config(folder / "run.toml", []), [], Checkpoints.write

    async def timed_write(checkpoints, ranks, version):
        began = time.monotonic()
        await write(checkpoints, ranks, version)
        writes.append((version, time.monotonic() - began))

    with ExitStack() as stack:
        address = stack.enter_context(private_ray(num_cpus=2))
        for _ in range(2):
            stack.enter_context(extra_node(address, hidden, cpus=2))
        stack.enter_context(patch.object(Checkpoints, "write", timed_write))
        stack.enter_context(patch("cluster.run.connect", lambda *_: ExitStack()))  # it is connected
        run_dir = stack.enter_context(claim_new(hidden / "run"))
        before = psutil.Process().io_counters().read_chars
        Runner(run_dir, prepare_start(run_dir, config, folder)).run()
        read = psutil.Process().io_counters().read_chars - before
        status = json.loads(status_json(run_dir))
    versions, seconds = options.updates, status["elapsed_s"]
    between = [each for version, each in writes if 0 < version < versions]
    # Version 0 is staged from its checkpoint, in float32, and the last is sampled by no engine.
    staged = (status["staged_bytes"] / 2 / PARAMETERS - 4) / (versions - 1)
    print(
        f"{staged:.3f} bytes a parameter for each node and version; the driver's process read "
        f"{read / 1e6:.0f} MB in all, and {status['staged_bytes'] / 1e6:,.0f} MB were staged",
        f"of {seconds:.0f} s, {len(between)} checkpoints were being written for "
        f"{sum(between) / seconds:.1%}, and with the first and last versions for "
        f"{sum(each for _, each in writes) / seconds:.1%}",
        sep="\n",
    )


if __name__ == "__main__":
    main()
