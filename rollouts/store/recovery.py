"""Brings back the scheduler: its last snapshot, and then the journal's events since."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from rollouts.scheduler.advantages import Estimator
from rollouts.scheduler.commands import Command, RankTrajectory, StartTrajectory
from rollouts.scheduler.config import SchedulerSpec
from rollouts.scheduler.core import Scheduler
from rollouts.scheduler.events import Event
from rollouts.scheduler.ranking import Ranking
from rollouts.store.records import SchedulerSnapshot
from rollouts.store.tables import View


def restore_scheduler(
    view: View, ranking: Ranking | None, estimator: Estimator | None = None
) -> Scheduler:
    """Restores the scheduler. If this revision would decide differently, the journal wins."""
    snapshot = view.meta("snapshot", SchedulerSnapshot)
    spec = view.meta("scheduler_spec", SchedulerSpec)
    events, commands = msgspec.msgpack.Decoder(Event), msgspec.msgpack.Decoder(list[Command])

    def journal() -> Iterator[tuple[Event, list[Command]]]:
        for _, entry in view.journal(snapshot.events):
            yield events.decode(entry.event), commands.decode(entry.commands)

    scheduler = Scheduler(spec, ranking, snapshot=snapshot.state, estimator=estimator)
    for event, then in journal():
        if then != (now := scheduler.handle(event)) and _unranked(then) != _unranked(now):
            scheduler = Scheduler(spec, ranking, snapshot=snapshot.state, estimator=estimator)
            scheduler.follow(journal())
            break
    return scheduler


def _unranked(decided: list[Command]) -> list[Command]:
    """Strips ranks: the user may have changed the ranking, and no stored record depends on it."""
    return [
        replace(each, rank=()) if isinstance(each, StartTrajectory) else each
        for each in decided
        if not isinstance(each, RankTrajectory)
    ]
