"""Seconds for an update of 4 x 8 GSM8K samples, against TRL's GRPOTrainer, in one run.

    python -m tests.benchmarks.against_trl GSM8K.jsonl FOLDER --trl PYTHON

Both sides get the same problems, model, reward and cores, and start-up is left out. Rollover's
time includes storing every token, and writing weights and optimizer after each update. TRL saves
nothing.
"""

import argparse
import json
import subprocess
from pathlib import Path

from rollouts.config.schema import ModelConfig
from rollouts.models.files import model_folder
from tests.benchmarks.running import HERE, rollover

CONFIG = """
sampling.max_turn_tokens = 256
schedule = {{ groups_per_update = 4, group_size = 8 }}
train.learning_rate = 1e-6
tasks = [{{ file = "tasks.jsonl", env = "{here}/gsm8k_env.py:Problem" }}]
"""
FASTEST = {"per_device_train_batch_size": 2, "cache_implementation": "static"}


def ours(folder, policy, updates):
    settings = [f"schedule.policy={policy}", f"updates={updates}"]
    status = rollover("run", folder / "run.toml", folder / policy, *settings)
    history = status["history"]
    print(f"{policy}: training took", *(f"{each['train_s']:.1f}" for each in history), "s")
    seconds = history[-1]["elapsed_s"] - status["setup_s"]
    return {"seconds": seconds, "tokens": sum(each["metrics"]["loss_tokens"] for each in history)}


def theirs(folder, python, updates, settings):
    words = [model_folder(ModelConfig().name), folder / "tasks.jsonl", str(updates), settings]
    # As a script it would have this folder on its path, whose names hide packages: `kernels`.
    output = subprocess.check_output([python, "-m", "tests.benchmarks.trl_side", *words])
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("problems", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trl", required=True, help="an interpreter that has TRL")
    parser.add_argument("--trl-settings", default=json.dumps(FASTEST))
    parser.add_argument("--updates", type=int, default=3)
    options = parser.parse_args()
    folder, updates = options.folder, options.updates
    folder.mkdir(parents=True)
    rows = options.problems.read_text().split("\n")[: 4 * updates]
    (folder / "tasks.jsonl").write_text("\n".join(rows))
    (folder / "run.toml").write_text(CONFIG.format(here=HERE))
    results = {
        "sync": ours(folder, "sync", updates),
        "TRL": theirs(folder, options.trl, updates, options.trl_settings),
        "rollover": ours(folder, "rollover", updates),
    }
    trl = results["TRL"]
    for name, each in results.items():
        rate = each["tokens"] / each["seconds"]
        print(
            f"{name}: {each['seconds'] / updates:.1f} s an update "
            f"({trl['seconds'] / each['seconds']:.2f}x), {each['tokens']:,} trained tokens, "
            f"{rate:.1f} a second ({rate * trl['seconds'] / trl['tokens']:.2f}x)"
        )


if __name__ == "__main__":
    main()
