"""Feeds a run's journal to a new scheduler, and checks the stored trajectories against it."""

from collections import Counter
from itertools import zip_longest

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from rollouts.base.errors import RunError
from rollouts.config.advantage import load_estimator
from rollouts.config.ranking import load_ranking
from rollouts.scheduler.commands import Command
from rollouts.scheduler.config import SchedulerSpec
from rollouts.scheduler.core import REVISION, Scheduler
from rollouts.scheduler.events import Event
from rollouts.store.reader import read_run
from rollouts.store.run_dir import RunDir
from rollouts.store.scan import file_batches
from rollouts.store.stored_config import located
from rollouts.store.tables import View


class Replayed(Struct, frozen=True):
    trajectories: int
    events: int
    decisions: int | None
    """How many decisions were compared. None if another scheduler revision wrote the journal."""


def replay(run_dir: RunDir) -> Replayed:
    """Raises `RunError` at the first difference."""
    with read_run(run_dir) as view:
        comparable = view.meta("scheduler_revision", int) == REVISION
        decisions = _compare_decisions(run_dir, view) if comparable else None
        _compare_rows(run_dir, view)
        return Replayed(view.status().ledger.admitted, view.count("journal"), decisions)


def _compare_decisions(run_dir: RunDir, view: View) -> int:
    spec = view.meta("scheduler_spec", SchedulerSpec)
    config = located(view.config(), view, run_dir)
    estimator = load_estimator(config.train.advantage)
    scheduler = Scheduler(spec, load_ranking(config.schedule.ranking), estimator=estimator)
    events, commands = msgspec.msgpack.Decoder(Event), msgspec.msgpack.Decoder(list[Command])
    decisions = 0
    for number, entry in view.journal():
        event = events.decode(entry.event)
        for then, now in zip_longest(commands.decode(entry.commands), scheduler.handle(event)):
            if then != now:
                raise RunError(
                    f"event {number}, {event}, gave {then or 'nothing'} in the run "
                    f"and gives {now or 'nothing'} now."
                )
            decisions += 1
    if scheduler.ledger != (stored := view.status().ledger):
        raise RunError(f"the journal gives {scheduler.ledger}, but the run stored {stored}.")
    return decisions


def _compare_rows(run_dir: RunDir, view: View) -> None:
    found = Counter(record.outcome.value for _, record in view.trajectories())
    for file in view.files():
        for batch in file_batches(run_dir.check(file), ["outcome"]):
            found.update(batch["outcome"].to_pylist())
    found["admitted"] = found.total()
    ledger = view.status().ledger
    if found != Counter(asdict(ledger)):
        raise RunError(f"the run stored {ledger}, but its trajectories are {dict(found)}.")
