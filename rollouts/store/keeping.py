"""Which checkpoints a run keeps besides its newest."""

from collections.abc import Iterable
from statistics import fmean

from rollouts.config.schema import Config
from rollouts.store.records import EvaluationRecord, Status
from rollouts.store.run_dir import RunDir


def may_be_kept(config: Config, version: int) -> bool:
    """Whether the version must be written. Any that is evaluated may prove to be the best."""
    every = config.train.keep_every
    is_evaluated = config.train.keep_best and not version % config.eval.every
    return is_evaluated or bool(every and not version % every)


def best_version(evaluations: Iterable[EvaluationRecord]) -> int | None:
    """By the mean of its sources' mean rewards. Of equals, the first."""
    rewards: dict[int, list[float | None]] = {}
    for each in evaluations:
        rewards.setdefault(each.version, []).append(each.mean_reward)
    means = {n: fmean(e or 0 for e in own) for n, own in rewards.items() if None not in own}
    return max(means, key=means.__getitem__, default=None)


def prune(run_dir: RunDir, version: int, config: Config, status: Status) -> None:
    """Deletes the checkpoints up to `version` that the config does not keep."""
    train, best = config.train, best_version(status.evaluations)
    scored = max((each.version for each in status.evaluations), default=-1)

    def is_spared(number: int) -> bool:
        is_best = train.keep_best and (
            number == best or (number > scored and may_be_kept(config, number))
        )
        return is_best or bool(train.keep_every and not number % train.keep_every)

    run_dir.prune(version, train.keep_checkpoints, is_spared)
