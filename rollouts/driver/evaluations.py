"""An evaluation's figures: its mean reward and pass@k, each with a standard error over tasks."""

from collections.abc import Mapping
from math import comb, sqrt

from rollouts.config.schema import Config
from rollouts.scheduler.commands import RecordEvaluation
from rollouts.store.records import (
    EvaluationRecord,
    EvaluationTally,
    PassRate,
    SourceCounts,
    Status,
)


def count_sample(
    status: Status, config: Config, source: str, group: int, reward: float | None
) -> None:
    """A sample that failed has no reward, and does not pass."""
    tally = status.signs.evaluating.setdefault(source, EvaluationTally())
    (rewards := tally.unfinished.setdefault(str(group), [])).append(reward)
    if len(rewards) == config.eval.samples:
        del tally.unfinished[str(group)]
        passes = sum(e is not None and e >= config.curriculum.pass_reward for e in rewards)
        tally.by_passes[passes] = tally.by_passes.get(passes, 0) + 1
        failure = _failure_reward(status, source)
        mean = sum(failure if each is None else each for each in rewards) / len(rewards)
        tally.total, tally.squares = tally.total + mean, tally.squares + mean**2


def evaluation_of(result: RecordEvaluation, config: Config, status: Status) -> EvaluationRecord:
    source, samples = config.tasks[result.source].name, config.eval.samples
    tally, mean = status.signs.evaluating.pop(source, EvaluationTally()), result.mean_reward
    if mean is not None and result.failed:
        total = mean * result.finished + _failure_reward(status, source) * result.failed
        mean = total / (result.finished + result.failed)
    tasks = sum(tally.by_passes.values())
    is_whole = tasks and tasks * samples == result.finished + result.failed
    sizes = sorted({samples, *(2**n for n in range(samples.bit_length()))}) if is_whole else []
    return EvaluationRecord(
        version=result.version,
        source=source,
        mean_reward=mean,
        finished=result.finished,
        failed=result.failed,
        standard_error=_standard_error(tasks, tally.total, tally.squares) if is_whole else None,
        pass_at=tuple(pass_rate(tally.by_passes, samples, k) for k in sizes),
    )


def pass_rate(by_passes: Mapping[int, int], samples: int, k: int) -> PassRate:
    """The chance that k of a task's samples, drawn at random, have one that passes."""
    chances = {n: 1 - comb(samples - n, k) / comb(samples, k) for n in by_passes}
    tasks, total, squares = (
        sum(count * chances[n] ** power for n, count in by_passes.items()) for power in range(3)
    )
    return PassRate(k, total / tasks, _standard_error(tasks, total, squares))


def _standard_error(count: float, total: float, squares: float) -> float | None:
    return sqrt(max(0, squares - total**2 / count) / (count - 1) / count) if count > 1 else None


def _failure_reward(status: Status, source: str) -> float:
    return min(0.0, status.signs.sources.get(source, SourceCounts()).lowest)
