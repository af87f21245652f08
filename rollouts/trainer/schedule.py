"""The learning rate of an update. It depends on no state, so a resume or a replay repeats it."""

from math import cos, pi

from rollouts.config.schema import TrainConfig


def learning_rate(config: TrainConfig, version: int, updates: int) -> float:
    """For the update that makes `version`, of `updates` in all. No update has a rate of 0."""
    warmup = config.warmup_updates
    if version <= warmup:
        return config.learning_rate * version / warmup
    done = min(1.0, (version - 1 - warmup) / max(1, updates - warmup))
    shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + cos(pi * done)) / 2}
    return config.learning_rate * shapes[config.lr_schedule]
