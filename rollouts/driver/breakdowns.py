"""Counts training trajectories by source and by `data_source`, from one update to the next."""

import json
from collections.abc import Iterable

from rollouts.scheduler.advantages import MIN_ADVANTAGE
from rollouts.scheduler.commands import Command, ReleaseTrajectory
from rollouts.store.breakdown import Breakdown
from rollouts.store.records import GroupRecord, Status
from rollouts.store.tables import View
from rollouts.types.tasks import Task

MAX_BREAKDOWNS = 64
"""Past this many between two updates, a new `data_source` counts only toward its source."""


def data_source_of(task: Task) -> str | None:
    """The row's `data_source`, by which verl's files tell their datasets apart."""
    row = json.loads(task.row) if '"data_source"' in task.row else None
    name = row.get("data_source") if isinstance(row, dict) else None
    return name[:100] if isinstance(name, str) else None


def count_in(status: Status, group: GroupRecord, counts: Breakdown) -> None:
    if group.is_eval:
        return
    recent = status.signs.since_update
    recent.setdefault(group.source_name, Breakdown()).add(counts)
    name = f"{group.source_name}/{group.data_source}"
    if group.data_source and (name in recent or len(recent) < MAX_BREAKDOWNS):
        recent.setdefault(name, Breakdown()).add(counts)


def count_groups(view: View, decided: Iterable[Command], status: Status) -> None:
    """A baseline set's members are all released by one event."""
    has_signal: dict[int, bool] = {}
    for each in decided:
        if isinstance(each, ReleaseTrajectory) and each.in_baseline:
            group = view.trajectory(each.trajectory).group
            has_signal[group] = has_signal.get(group) or abs(each.advantage or 0) >= MIN_ADVANTAGE
    for group, own in has_signal.items():
        count_in(status, view.group(group), Breakdown(groups=1, flat_groups=int(not own)))
