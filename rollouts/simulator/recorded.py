"""A stored run as a workload, with costs that are fitted to the times that it measured."""

from itertools import accumulate, chain, combinations, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from msgspec import to_builtins
from numpy.typing import NDArray

from rollouts.base.errors import InputError
from rollouts.simulator.costs import Costs, training_work
from rollouts.simulator.workload import Workload, WorkloadEpisode, WorkloadTurn
from rollouts.store.reader import open_run
from rollouts.store.records import Timings, UpdateRecord
from rollouts.store.run_dir import RunDir
from rollouts.store.scan import all_batches
from rollouts.types.step_times import COLUMNS

_COLUMNS = ["trajectory_id", "group_id", "source", "stop_reason", "versions", "wait_seconds"]
_COLUMNS += ["segment_starts", "summary_starts", "turn_order"]


class Recording(NamedTuple):
    sources: list[tuple[Workload, float]]
    """The training sources, each with its weight."""
    costs: Costs
    token_bytes: int
    settings: dict[str, Any]
    """The run's settings, in the shape of a simulation's config."""


class _Member(NamedTuple):
    trajectory: int
    source: str
    episode: WorkloadEpisode
    """The episode so far, which may be unfinished."""
    unfinished_since: int | None
    """The version of its first token, if it was still running at the end."""


def read_recording(run_dir: RunDir) -> Recording:
    with open_run(run_dir) as database:
        with database.view() as view:
            config, timings = view.config(), view.meta("timings", Timings)
            updates = view.updates()
        batches = (batch.to_pylist() for batch in all_batches(run_dir, database, _COLUMNS))
        members = sorted(filter(None, map(_member, chain.from_iterable(batches))))
    if config.engine.kind != "embedded":
        raise InputError(
            f"{run_dir.path}: ran on servers, whose steps are not timed. Only a run on the "
            "embedded engine can be calibrated on."
        )
    if not (updates and timings.steps and timings.loads):
        raise InputError(f"{run_dir.path}: has no update to calibrate on. Let the run make one.")
    known = _unbiased_members(members, len(updates) - config.schedule.overdue_age)
    sources = []
    for source in config.tasks:
        own = [each.episode for each in known if each.source == source.name]
        own = own or [each.episode for each in members if each.source == source.name]
        if own and not source.eval:
            name = f"{run_dir.path}, {source.name}"
            sources.append((Workload(name, own, keeps_order=True), source.weight))
    settings: dict[str, Any] = {
        "seed": config.seed,
        "updates": len(updates),
        "schedule": to_builtins(config.schedule),
        "engine": {"count": len(timings.engines) or 1, "max_batch": config.engine.max_batch or 64},
        "kv": {key: each for key, each in to_builtins(config.kv).items() if key != "restore"},
    }
    if plan := timings.plan:
        settings["engine"] |= {"max_batch": plan.max_batch, "leaves": plan.engine_leaves}
        settings["kv"] |= {"device_bytes": plan.kv_bytes, "host_bytes": timings.host_pool_bytes}
    costs = _calibrate(timings, updates, {each.trajectory: each.episode for each in members})
    return Recording(sources, costs, timings.token_bytes, settings)


def fit(products: NDArray[np.float64]) -> list[float]:
    """Non-negative least squares. `products` is X.T @ X, where X's last column is the time."""
    size = len(products) - 1
    scale = np.sqrt(np.diag(products)[:size]).clip(min=1e-30)
    gram, moments = products[:size, :size] / np.outer(scale, scale), products[:size, size] / scale
    best = np.zeros(size)
    for count in range(1, size + 1):
        for kept in map(list, combinations(range(size), count)):
            trial = np.zeros(size)
            trial[kept] = np.linalg.lstsq(gram[np.ix_(kept, kept)], moments[kept])[0]
            if trial.min() >= 0 and trial @ moments > best @ moments * (1 + 1e-9):
                best = trial
    return [float(each) for each in best / scale]


def _member(row: dict[str, Any]) -> _Member | None:
    runs = [len(list(run)) for _, run in groupby(row["versions"], key=lambda each: each is None)]
    if len(runs) < 2:
        return None
    if (order := row["turn_order"]) and order != sorted(order):
        raise InputError(
            f"{row['trajectory_id']} has branches that ran at once, and a simulated episode takes "
            "one turn at a time. Calibrate on a run without sub-agents."
        )
    observed, waits = [*runs[2::2], 0], [*row["wait_seconds"], 0.0]
    for turn, (start, end) in enumerate(pairwise(list(accumulate(runs))[1::2])):
        if start in row["segment_starts"]:  # a rewritten context: simulated ones only grow
            observed[turn] = 0
        if end - runs[2 * turn + 3] in (row["summary_starts"] or ()):  # a summary has no tool wait
            waits.insert(turn + 2, 0.0)
    turns = tuple(map(WorkloadTurn, runs[1::2], observed, waits[1:]))
    episode = WorkloadEpisode(row["group_id"], runs[0], turns, setup_seconds=waits[0])
    since = None if row["stop_reason"] else row["versions"][runs[0]]
    return _Member(int(row["trajectory_id"][1:]), row["source"], episode, since)


def _unbiased_members(members: list[_Member], cutoff_version: int) -> list[_Member]:
    """Keeps the groups before the first that the run's end cut off too early to show its length.

    Including the finished groups after that one would bias the workload towards short episodes.
    """
    for member in members:
        if member.unfinished_since is not None and member.unfinished_since > cutoff_version:
            before = [each for each in members if each.trajectory < member.trajectory]
            return [each for each in before if each.episode.group != member.episode.group]
    return members


def _calibrate(
    timings: Timings, updates: list[UpdateRecord], episodes: dict[int, WorkloadEpisode]
) -> Costs:
    products = np.sum([each.products for each in timings.steps.values()], axis=0)
    step, sequence, context, prefill, pair, moved = fit(products.reshape(COLUMNS, COLUMNS))
    batches = [[episodes[number] for number in update.trajectories] for update in updates]
    tokens = [training_work([(each.group, each) for each in batch])[0] for batch in batches]
    rows = np.array([np.ones(len(updates)), tokens, [update.train_s for update in updates]])
    train_s, train_token_s = fit(rows @ rows.T)
    return Costs(
        step_s=max(step, 1e-6),
        step_sequence_s=sequence,
        step_context_s=context,
        prefill_token_s=prefill,
        prefill_pair_s=pair,
        device_tokens=1,  # the three capacities follow from the run's [kv] table
        host_tokens=0,
        disk_tokens=0,
        host_token_s=moved,
        disk_token_s=0.0,
        train_s=train_s,
        train_token_s=train_token_s,
        train_pair_s=0.0,
        load_s=timings.load_s / timings.loads,
        report_s=1.0,
    )
