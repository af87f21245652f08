"""Brings back the scheduler: its last snapshot, and then the journal's events since."""

import msgspec
from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.scheduler.commands import Command, RankTrajectory, StartTrajectory
from rollouts.scheduler.config import SchedulerSpec
from rollouts.scheduler.core import REVISION, Scheduler
from rollouts.scheduler.events import Event
from rollouts.scheduler.ranking import Ranking
from rollouts.store.records import SchedulerSnapshot
from rollouts.store.tables import View


def restore_scheduler(view: View, ranking: Ranking | None) -> Scheduler:
    """The stored trajectories follow the stored decisions, so the same ones must come again."""
    snapshot = view.meta("snapshot", SchedulerSnapshot)
    spec = view.meta("scheduler_spec", SchedulerSpec)
    scheduler = Scheduler(spec, ranking, snapshot=snapshot.state)
    events, commands = msgspec.msgpack.Decoder(Event), msgspec.msgpack.Decoder(list[Command])
    for number, entry in view.journal(snapshot.events):
        then, now = commands.decode(entry.commands), scheduler.handle(events.decode(entry.event))
        if then != now and _unranked(then) != _unranked(now):
            revision = view.meta("scheduler_revision", int)
            raise InputError(
                f"event {number} of the journal gave other decisions under scheduler revision "
                f"{revision} than it does under {REVISION}. Resume the run with the release that "
                "wrote it, and stop it with Ctrl-C. Any later release then goes on from there."
            )
    return scheduler


def _unranked(decided: list[Command]) -> list[Command]:
    """A user may have changed their ranking since, and no stored record depends on a rank."""
    return [
        replace(each, rank=()) if isinstance(each, StartTrajectory) else each
        for each in decided
        if not isinstance(each, RankTrajectory)
    ]
