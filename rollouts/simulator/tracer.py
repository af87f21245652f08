"""Records a simulation's timelines and pace, as the coordinator does, for `rollover report`."""

from collections.abc import Iterable

from rollouts.driver.pace_tracker import PaceTracker
from rollouts.scheduler import commands, events
from rollouts.scheduler.core import Scheduler
from rollouts.scheduler.ledger import Outcome
from rollouts.simulator.clock import Clock
from rollouts.simulator.engine import Sequence
from rollouts.simulator.memory import Tier
from rollouts.simulator.saved import SimulationWriter, Update
from rollouts.store.pace import Activity, Span
from rollouts.store.timeline import turn_to


class Tracer:
    def __init__(
        self, writer: SimulationWriter, scheduler: Scheduler, clock: Clock, pool: Tier
    ) -> None:
        self._writer, self._scheduler, self._clock = writer, scheduler, clock
        self._tracker = PaceTracker(scheduler, clock.now)
        self._tiers = {"host": pool, "disk": pool.below}
        self._spans: dict[int, list[Span]] = {}
        self._updates: list[Update] = []

    def handle(self, event: events.Event) -> list[commands.Command]:
        """Wraps `Scheduler.handle`, and records the event and its commands."""
        now_s, tracker = self._clock.now, self._tracker
        tracker.advance(now_s)
        decided = self._scheduler.handle(event)
        tracker.follow(event, decided)
        if isinstance(event, events.UpdateFinished):
            self._updates[-1].end_s = now_s
        if any(isinstance(each, commands.StartUpdate) for each in decided):
            self._updates.append(Update(now_s, now_s, self._scheduler.outlook().is_paused))
        self._record_pool_use()
        return decided

    def note(self, sequence: Sequence, doing: Activity | None) -> None:
        """Records what a trajectory is doing now. None means that it has stopped running."""
        self._tracker.advance(self._clock.now)
        self._tracker.note(sequence.id, doing)
        turn_to(self._spans.setdefault(sequence.id, []), doing, self._clock.now)

    def settled(self, sequence: Sequence, outcome: Outcome, trained_at: int | None = None) -> None:
        self._writer.add(sequence, outcome, trained_at, self._spans.pop(sequence.id))

    def end(self, pending: Iterable[Sequence]) -> None:
        for sequence in pending:
            self.settled(sequence, Outcome.PENDING)
        self._writer.end(self._updates, self._tracker.periods, self._tracker.pace())

    def _record_pool_use(self) -> None:
        tiers = ((name, e) for name, e in self._tiers.items() if e and e.capacity_tokens)
        self._tracker.see_kv({name: e.used_tokens / e.capacity_tokens for name, e in tiers})
        self._tracker.end_period()
