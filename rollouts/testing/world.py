"""Engines, a trainer and episodes that do as the scheduler says, but late, twice or never."""

from collections.abc import Callable
from math import inf, nan
from random import Random

from rollouts.scheduler import commands as do
from rollouts.scheduler import events as saw
from rollouts.scheduler.admission import most_running
from rollouts.scheduler.config import SchedulerSpec
from rollouts.scheduler.core import (
    MAX_BATCHES_WITHOUT_SIGNAL,
    MAX_FAILED_GROUPS,
    MAX_SKIPPED_STEPS,
    Scheduler,
)
from rollouts.scheduler.ledger import Outcome
from rollouts.scheduler.ranking import Ranking
from rollouts.testing.audit import Audit
from rollouts.testing.expected import ExpectedTrajectory, require

_REWARDS = (0.0, 1.0, -0.3)


def _is_from(reply: saw.Event, engine: int | None) -> bool:
    return isinstance(reply, saw.WeightsLoaded) and reply.engine == engine


class World:
    def __init__(
        self, spec: SchedulerSpec, engines: int, ranking: Ranking | None, carried_first: bool
    ) -> None:
        self.audit = Audit(spec)
        self._spec, self._ranking, self._carried_first = spec, ranking, carried_first
        self._core = Scheduler(spec, ranking)
        self._restored = Scheduler(spec, ranking)
        self._heard: list[saw.Event] = []
        self._replies: list[saw.Event] = []
        self._joined = self._resumes = 0
        for _ in range(engines):
            self.add_an_engine(Random(0))
        self._tell(saw.RunStarted())
        self._answer_all()

    def sample(self, chance: Random) -> None:
        for expected in self._runnable():
            if chance.random() < 0.8:
                self._sample(expected)

    def finish(self, chance: Random) -> None:
        if runnable := self._runnable():
            self._finish(chance.choice(runnable), chance.choice(_REWARDS))

    def fail(self, chance: Random) -> None:
        if running := self.audit.running:
            expected = chance.choice(running)
            attempt = (expected.id, expected.attempt)
            if chance.random() < 0.3:
                self._tell(saw.TrajectoryFinished(*attempt, chance.choice([nan, inf]), "ended"))
            else:
                retryable, keeps_turns = chance.random() < 0.7, chance.random() < 0.5
                self._tell(saw.AttemptFailed(*attempt, "a fault", retryable, keeps_turns))
            self._tell_again(saw.TokensSampled(*attempt, 0, 1000))
            self._tell_again(saw.TrajectoryFinished(*attempt, 1.0, "late"))

    def answer(self, chance: Random) -> None:
        for _ in range(chance.randint(1, 4)):
            if self._replies:
                self._tell(self._replies.pop(chance.randrange(len(self._replies))))

    def let_the_young_overtake(self, chance: Random) -> None:
        """What makes groups overdue: updates go by while a few old trajectories run on."""
        self.sample(chance)
        for _ in range(chance.randint(1, 4) * self._spec.schedule.batch_size):
            self._answer_all()
            if runnable := self._runnable():
                self._finish(chance.choice(runnable[-3:]), chance.choice(_REWARDS))

    def stall_the_trainer(self, chance: Random) -> None:
        for _ in range(chance.choice([1, 2, 8]) * most_running(self._spec.schedule)):
            self._answer_all(but=lambda reply: isinstance(reply, saw.UpdateFinished))
            self.finish(chance)

    def stall_the_judge(self, chance: Random) -> None:
        for _ in range(chance.choice([1, 2, 8]) * most_running(self._spec.schedule)):
            self._answer_all(but=lambda reply: isinstance(reply, saw.GroupJudged))
            self.finish(chance)

    def skip_a_step(self, chance: Random) -> None:
        """The gradient of the update under way is not finite."""
        for place, reply in enumerate(self._replies):
            if isinstance(reply, saw.UpdateFinished):
                self._replies[place] = saw.UpdateFinished(reply.version, skipped=True)

    def load_slowly(self, chance: Random) -> None:
        """One engine is late with new weights, and meanwhile work may need a new place."""
        slow = chance.choice(list(self.audit.engines) or [None])
        for _ in range(chance.randint(1, 3) * self._spec.schedule.batch_size):
            self._answer_all(but=lambda reply: _is_from(reply, slow))
            self.finish(chance)
        if chance.random() < 0.5:
            self.lose_an_engine(chance)

    def repeat_an_old_event(self, chance: Random) -> None:
        for event in chance.choices(self._heard, k=8):
            self._tell_again(event)

    def report_load(self, chance: Random) -> None:
        """Twice, as work moves only after it has waited from one report to the next."""
        crowded = {engine: chance.random() < 0.5 for engine in self.audit.engines}
        for engine in 2 * list(crowded):
            here = [expected.id for expected in self.audit.running if expected.engine == engine]
            now = len(self._heard)
            report = saw.EngineReported(
                engine=engine,
                uptime_s=now,
                paused_s=now * chance.uniform(0, 1),
                request_s=now * chance.uniform(0, 9),
                queued_s=now * chance.uniform(0, 3),
                sampled_tokens=now,
                fastest_step_s=chance.choice([0.0, 0.1]),
                free_tokens=0 if crowded[engine] else 1000,
                queued=tuple(here[-2:]) if crowded[engine] else (),
            )
            self._tell(report)

    def lose_an_engine(self, chance: Random) -> None:
        if self.audit.engines:
            lost = chance.choice(list(self.audit.engines))
            self._tell(saw.EngineLost(lost))
            for reply in [each for each in self._replies if _is_from(each, lost)]:
                self._replies.remove(reply)
                self._tell_again(reply)
            if chance.random() < 0.7:
                self.add_an_engine(chance)

    def add_an_engine(self, chance: Random) -> None:
        self._joined += 1
        self._tell(saw.EngineJoined(self._joined - 1))

    def restart(self, chance: Random) -> None:
        self._restored = Scheduler(self._spec, self._ranking, snapshot=self._restored.snapshot())

    def crash(self, chance: Random) -> None:
        """Every process dies, with all that was on its way, and the run is resumed.

        Some rewards have been edited meanwhile.
        """
        self._replies.clear()
        self._resumes += 1
        self.restart(chance)
        edited = tuple(n for n in range(len(self._spec.sources)) if chance.random() < 0.3)
        groups = dict.fromkeys(each.group for each in self.audit.running)
        regradable = (each for each in groups if each.source in edited and chance.random() < 0.5)
        regraded = {e.id: chance.choice(_REWARDS) + 5 for group in regradable for e in group.held()}
        self._tell(saw.RunResumed(self._resumes, self._spec, edited, regraded))
        for _ in range(chance.randint(1, 2)):
            self.add_an_engine(chance)
        self._tell(saw.RunStarted())

    def drain(self) -> None:
        """With no more faults, and room for one trajectory at a time: the best ranked."""
        audit, chance = self.audit, Random(0)
        self.add_an_engine(chance)
        owed = set(audit.pending)
        for _ in range(5 * (len(owed) + most_running(self._spec.schedule))):
            self._answer_all()
            if audit.end or not owed & audit.pending.keys():
                break
            require(self._runnable(), "the scheduler never waits while nothing is on its way")
            self._finish(min(self._runnable(), key=lambda expected: expected.rank), chance.random())
        if audit.end and not audit.end.complete:
            outcomes = list(audit.outcomes.values())
            failing = outcomes.count(Outcome.FAILED) >= MAX_FAILED_GROUPS
            flat = outcomes.count(Outcome.NO_SIGNAL) >= MAX_BATCHES_WITHOUT_SIGNAL
            skips = sum(getattr(event, "skipped", False) for event in self._heard)
            flat |= skips >= MAX_SKIPPED_STEPS
            require(failing or flat, "a run ends early only after many failures or no signal")
        require(audit.end or not owed & audit.pending.keys(), "all admitted work ends")

    def _runnable(self) -> list[ExpectedTrajectory]:
        engines = self.audit.engines
        return [
            expected for expected in self.audit.running if engines.get(expected.engine) is not None
        ]

    def _sample(self, expected: ExpectedTrajectory) -> None:
        version, total = self.audit.engines[expected.engine], len(expected.versions) + 1
        assert version is not None
        self._tell(saw.TokensSampled(expected.id, expected.attempt, version, total, total + 10))

    def _finish(self, expected: ExpectedTrajectory, reward: float) -> None:
        self._sample(expected)
        self._tell(saw.TrajectoryFinished(expected.id, expected.attempt, reward, "ended"))

    def _answer_all(self, but: Callable[[saw.Event], bool] = lambda reply: False) -> None:
        while reply := next((each for each in self._replies if not but(each)), None):
            self._replies.remove(reply)
            self._tell(reply)

    def _tell(self, event: saw.Event) -> None:
        if self.audit.end:
            return
        decided = self._handle(event)
        self._heard.append(event)
        self.audit.check(event, decided, self._core.ledger)
        self._replies += filter(None, map(self._reply_to, decided))
        if self._carried_first and decided:
            ranks = [
                (each.carried, each.rank) for each in self.audit.running if not each.group.is_eval
            ]
            last_carried = max((rank for carried, rank in ranks if carried), default=())
            is_ahead = all(carried or last_carried < rank for carried, rank in ranks)
            require(is_ahead, "carried work ranks ahead of fresh work")

    def _tell_again(self, event: saw.Event) -> None:
        if not self.audit.end:
            before = self._core.snapshot()
            is_ignored = not self._handle(event) and self._core.snapshot() == before
            require(is_ignored, "a repeated or late event changes nothing")

    def _handle(self, event: saw.Event) -> list[do.Command]:
        decided = self._core.handle(event)
        is_same = self._restored.handle(event) == decided
        require(is_same, "a restored scheduler decides as the original does")
        return decided

    def _reply_to(self, command: do.Command) -> saw.Event | None:
        match command:
            case do.DrawTask():
                task = command.index % (self._spec.sources[command.source].tasks or 10**9)
                return saw.TaskDrawn(command.group, command.index, f"task-{task}")
            case do.JudgeGroup():
                chance = Random(command.group)
                rewards = chance.choices([*_REWARDS * 5, nan, None], k=len(command.members))
                return saw.GroupJudged(command.group, tuple(rewards) * (chance.random() < 0.9))
            case do.StartUpdate():
                return saw.UpdateFinished(command.version + 1)
            case do.LoadWeights():
                return saw.WeightsLoaded(command.engine, command.version)
        return None
