"""TRL's side of against_trl.py, for the interpreter that has TRL. Its last line is JSON."""

import json
import sys
import tempfile
import time
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from tests.benchmarks.gsm8k_env import score

model, tasks, updates, settings = sys.argv[1:]
settings = json.loads(settings)
rows = [json.loads(line) for line in Path(tasks).read_text().splitlines()]
times, tokens = [], []


class Clock(TrainerCallback):
    def on_train_begin(self, *_, **__):
        times.append(time.monotonic())

    on_step_end = on_train_begin


def reward(completions, completion_ids, answer, **_):
    tokens.extend(map(len, completion_ids))
    return [score(each[0]["content"], gold) for each, gold in zip(completions, answer, strict=True)]


with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        output_dir=folder,
        max_steps=int(updates),
        num_generations=8,
        max_completion_length=256,
        gradient_accumulation_steps=32 // settings["per_device_train_batch_size"],
        learning_rate=1e-6,
        model_init_kwargs={"dtype": "float32"},
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "beta": 0.0},
        **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True},
        **settings,
    )
    prompts = [row | {"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
    GRPOTrainer(model, reward, config, Dataset.from_list(prompts), callbacks=[Clock()]).train()
print(json.dumps({"seconds": times[-1] - times[0], "tokens": sum(tokens)}))
