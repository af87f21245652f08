"""Repeats a run's updates from its stored batches, with no engine and no Ray.

On the same kind of CPU, with the same settings, it gives the same weights.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

import torch
from msgspec.structs import replace

from rollouts.base.durable import replacing
from rollouts.base.errors import InputError
from rollouts.config.schema import TrainConfig
from rollouts.models.loading import HOST, best_device, load_model
from rollouts.store.batch import examples_again
from rollouts.store.reader import read_run
from rollouts.store.run_dir import RunDir
from rollouts.store.stored_config import stored_config
from rollouts.store.trajectories import read_batches
from rollouts.trainer.trainer import Trainer

CHANGEABLE = ("train.*", "updates")


def train_again(
    run_dir: RunDir, new: RunDir, overrides: Sequence[str], say: Callable[[str], None]
) -> None:
    with read_run(run_dir) as view:
        config = stored_config(view, overrides, CHANGEABLE)
        updates = view.updates()[: config.updates]
        for file in view.checkpoint():
            if (run_dir.path / file.path).parent == run_dir.checkpoint(0):
                run_dir.check(file)
    if not updates:
        raise InputError(f"{run_dir.path}: has made no update yet.")
    trainer = Trainer(
        run_dir.checkpoint(0), config.train, config.sampling.temperature, best_device()
    )
    _save(trainer, new, 0)
    for update, batch in zip(
        updates, islice(read_batches(run_dir.path), len(updates)), strict=True
    ):
        train = _settings(update.train, config.train, overrides)
        trainer.configure(train)
        torch.set_num_threads(train.threads or 1)
        examples = examples_again(update, batch, config, train)
        metrics = trainer.update(examples, batch.sampled_tokens) if examples else update.metrics
        _save(trainer, new, update.version)
        new.prune(update.version, config.train.keep_checkpoints)
        line = f"update {update.version}/{len(updates)}: loss {metrics.loss:.4g}"
        if update.metrics.loss is not None:
            line += f" ({update.metrics.loss:.4g} in the run)"
        line += ", and the step is skipped" * metrics.skipped
        if run_dir.checkpoint(update.version).is_dir():
            gap = _largest_gap(run_dir.checkpoint(update.version), new.checkpoint(update.version))
            line += f"; weights differ by up to {gap:.3g}" if gap else "; the same weights"
        say(line)
    say(f"the last checkpoint is {new.checkpoint(len(updates))}")


def _settings(then: TrainConfig, now: TrainConfig, overrides: Sequence[str]) -> TrainConfig:
    """Applies the overrides to the update's stored settings, which a resume may have changed."""
    keys = (override.partition("=")[0].strip().partition(".") for override in overrides)
    names = [name for table, _, name in keys if table == "train"]
    if "" in names:
        return replace(now, threads=now.threads or then.threads)
    return replace(then, **{name: getattr(now, name) for name in names})


def _save(trainer: Trainer, new: RunDir, version: int) -> None:
    with replacing(new.checkpoint(version)) as partial:
        trainer.snapshot().write(partial)


def _largest_gap(one: Path, other: Path) -> float:
    ours, theirs = (load_model(each, HOST).parameters() for each in (one, other))
    return max((a - b).abs().max().item() for a, b in zip(ours, theirs, strict=True))
