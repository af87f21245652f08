"""Compares a run's harnesses, on the tasks that all of a source's harnesses have finished."""

from collections import Counter, defaultdict
from math import isnan, nan
from statistics import fmean, stdev
from typing import NamedTuple

from msgspec import Struct

from rollouts.base.errors import InputError
from rollouts.base.terminal import printable
from rollouts.store.reader import read_run
from rollouts.store.run_dir import RunDir
from rollouts.store.trajectories import read_trajectories


class HarnessFigures(Struct, frozen=True, kw_only=True):
    """The results of one harness on one source. Each mean gives every task the same weight."""

    source: str
    harness: str
    tasks: int
    failed: int
    success: float
    success_error: float | None
    reward: float
    sampled_tokens: float
    read_tokens: float
    """The tokens that were not sampled, including those that a rewritten context repeats."""
    turns: float
    seconds: float


class _Attempt(NamedTuple):
    success: float
    reward: float
    sampled_tokens: float
    read_tokens: float
    turns: float
    seconds: float


def compare(run_dir: RunDir) -> list[HarnessFigures]:
    with read_run(run_dir) as view:
        config = view.config()
    attempts: dict[tuple[str, str], dict[str, list[_Attempt]]] = defaultdict(
        lambda: defaultdict(list)
    )
    failed: Counter[tuple[str, str]] = Counter()
    lowest: dict[str, float] = defaultdict(float)
    for each in read_trajectories(run_dir.path):
        key = each.source, each.harness or ""
        failed[key] += each.outcome == "failed"
        if each.outcome == "failed" or each.raw_reward is not None:
            read = each.versions.count(None)
            seconds = sum(each.wait_seconds) + sum(each.sampling_seconds or ())
            reward = nan if each.raw_reward is None else each.raw_reward
            lowest[each.source] = min(lowest[each.source], each.raw_reward or 0.0)
            success = reward >= config.curriculum.pass_reward
            attempt = _Attempt(
                success, reward, len(each.versions) - read, read, each.turns, seconds
            )
            attempts[key][each.task_id].append(attempt)
    figures = []
    for source in config.tasks:
        keys = [(source.name, each.name) for each in config.harnesses_of(source)]
        shared = set.intersection(*(set(attempts[key]) for key in keys))
        for key in keys if shared and len(keys) > 1 else ():
            figures.append(
                _figures(
                    key,
                    [_mean(_scored(attempts[key][e], lowest[source.name])) for e in shared],
                    failed[key],
                )
            )
    if not figures:
        raise InputError(
            f"{run_dir.path}: no task has been finished under several harnesses. Give the config "
            "two [[harnesses]] or more, and run `rollover collect`."
        )
    return figures


def comparison_text(figures: list[HarnessFigures]) -> str:
    rows = [["source", "harness", "tasks", "failed", "success", "reward"]]
    rows[0] += ["sampled", "read", "turns", "seconds"]
    for each in figures:
        error = "" if each.success_error is None else f" ± {each.success_error:.0%}"
        row = [each.source, each.harness, f"{each.tasks:,}", f"{each.failed:,}"]
        row += [f"{each.success:.0%}{error}", f"{each.reward:.3f}", f"{each.sampled_tokens:,.0f}"]
        rows.append([*row, f"{each.read_tokens:,.0f}", f"{each.turns:.1f}", f"{each.seconds:.1f}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return printable("\n".join(lines))


def _scored(attempts: list[_Attempt], lowest: float) -> list[_Attempt]:
    """As in an evaluation, a failure counts as 0, or as the lowest reward if that is less."""
    return [each._replace(reward=lowest) if isnan(each.reward) else each for each in attempts]


def _mean(attempts: list[_Attempt]) -> _Attempt:
    return _Attempt(*map(fmean, zip(*attempts, strict=True)))


def _figures(key: tuple[str, str], tasks: list[_Attempt], failed: int) -> HarnessFigures:
    error = stdev(each.success for each in tasks) / len(tasks) ** 0.5 if tasks[1:] else None
    return HarnessFigures(
        source=key[0],
        harness=key[1],
        tasks=len(tasks),
        failed=failed,
        success_error=error,
        **_mean(tasks)._asdict(),
    )
