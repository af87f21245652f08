"""Repeats a run's updates from its stored batches, with no engine and no Ray.

On the same kind of CPU, with the same settings, it gives the same weights.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from rollouts.base.durable import replacing
from rollouts.base.errors import InputError
from rollouts.config.schema import TrainConfig
from rollouts.models.files import ADAPTER_FILE, copy_model
from rollouts.models.loading import HOST, best_device, load_model
from rollouts.store.batch import examples_again
from rollouts.store.keeping import prune
from rollouts.store.reader import read_run
from rollouts.store.run_dir import RunDir
from rollouts.store.stored_config import located, settings_of, stored_config
from rollouts.store.trajectories import read_batches
from rollouts.trainer.trainer import Trainer

CHANGEABLE = ("train.*", "updates")


def train_again(
    run_dir: RunDir, new: RunDir, overrides: Sequence[str], say: Callable[[str], None]
) -> None:
    with read_run(run_dir) as view:
        config = located(stored_config(view, overrides, CHANGEABLE), view, run_dir)
        if config.train.advantage != located(view.config(), view, run_dir).train.advantage:
            raise InputError("--set: train.advantage cannot change, as the advantages are stored.")
        status = view.status()
        updates = view.updates()[: config.updates]
        for file in view.checkpoint():
            if (run_dir.path / file.path).parent == run_dir.checkpoint(0):
                run_dir.check(file)
    if not updates:
        raise InputError(f"{run_dir.path}: has made no update yet.")
    settings = [_settings(settings_of(each, config), config.train, overrides) for each in updates]
    loaded_for = replace(config.train, kl_weight=max(each.kl_weight for each in settings))
    trainer = Trainer(run_dir.checkpoint(0), loaded_for, config.sampling.temperature, best_device())
    with replacing(new.checkpoint(0)) as partial:
        copy_model(run_dir.checkpoint(0), partial)
    batches = islice(read_batches(run_dir.path), len(updates))
    for update, train, batch in zip(updates, settings, batches, strict=True):
        trainer.configure(train)
        torch.set_num_threads(train.threads or 1)
        examples = examples_again(update, batch, config, train)
        facts = replace(update.facts, updates=update.planned_updates or len(updates))
        metrics = (
            trainer.update(examples, batch.sampled_tokens, facts) if examples else update.metrics
        )
        with replacing(new.checkpoint(update.version)) as partial:
            trainer.snapshot(str(new.checkpoint(0).resolve())).write(partial)
        prune(new, update.version, config, status)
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


def _largest_gap(one: Path, other: Path) -> float:
    ours, theirs = (
        load_file(each / ADAPTER_FILE)
        if (each / ADAPTER_FILE).exists()
        else load_model(each, HOST).state_dict()
        for each in (one, other)
    )
    return max(float((each - theirs[name]).abs().max()) for name, each in ours.items())
