"""Follows a simulation as the coordinator follows a real run, so that it can have a report."""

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
        self, keeper: SimulationWriter, scheduler: Scheduler, clock: Clock, pool: Tier
    ) -> None:
        self._keeper, self._scheduler, self._clock = keeper, scheduler, clock
        self._tracker = PaceTracker(scheduler, clock.now)
        self._tiers = {"host": pool, "disk": pool.below}
        self._spans: dict[int, list[Span]] = {}
        self._updates: list[Update] = []

    def handle(self, event: events.Event) -> list[commands.Command]:
        """In the scheduler's place."""
        now_s, tracker = self._clock.now, self._tracker
        tracker.advance(now_s)
        decided = self._scheduler.handle(event)
        tracker.follow(event, decided)
        if isinstance(event, events.UpdateFinished):
            self._updates[-1].end_s = now_s
        if any(isinstance(each, commands.StartUpdate) for each in decided):
            self._updates.append(Update(now_s, now_s, self._scheduler.outlook().is_paused))
        self._see_pool()
        return decided

    def note(self, sequence: Sequence, doing: Activity | None) -> None:
        """With None, it has stopped running."""
        self._tracker.advance(self._clock.now)
        self._tracker.note(sequence.id, doing)
        turn_to(self._spans.setdefault(sequence.id, []), doing, self._clock.now)

    def settled(self, sequence: Sequence, outcome: Outcome, trained_at: int | None = None) -> None:
        self._keeper.add(sequence, outcome, trained_at, self._spans.pop(sequence.id))

    def end(self, pending: Iterable[Sequence]) -> None:
        for sequence in pending:
            self.settled(sequence, Outcome.PENDING)
        self._keeper.end(self._updates, self._tracker.periods, self._tracker.pace())

    def _see_pool(self) -> None:
        tiers = ((name, e) for name, e in self._tiers.items() if e and e.capacity_tokens)
        self._tracker.see_kv({name: e.used_tokens / e.capacity_tokens for name, e in tiers})
        self._tracker.end_period()
