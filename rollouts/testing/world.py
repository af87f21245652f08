"""Fake engines, trainer and episodes, which may answer the scheduler late, twice or never."""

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
        self._history: list[saw.Event] = []
        self._replies: list[saw.Event] = []
        self._joined = self._resumes = 0
        for _ in range(engines):
            self.add_an_engine(Random(0))
        self._submit(saw.RunStarted())
        self._answer_all()

    def sample(self, rng: Random) -> None:
        for expected in self._runnable():
            if rng.random() < 0.8:
                self._sample(expected)

    def finish(self, rng: Random) -> None:
        if runnable := self._runnable():
            self._finish(rng.choice(runnable), rng.choice(_REWARDS))

    def fail(self, rng: Random) -> None:
        if running := self.audit.running:
            expected = rng.choice(running)
            attempt = (expected.id, expected.attempt)
            if rng.random() < 0.3:
                self._submit(saw.TrajectoryFinished(*attempt, rng.choice([nan, inf]), "ended"))
            else:
                retryable, keeps_turns = rng.random() < 0.7, rng.random() < 0.5
                self._submit(saw.AttemptFailed(*attempt, "a fault", retryable, keeps_turns))
            self._submit_stale(saw.TokensSampled(*attempt, 0, 1000))
            self._submit_stale(saw.TrajectoryFinished(*attempt, 1.0, "late"))

    def answer(self, rng: Random) -> None:
        for _ in range(rng.randint(1, 4)):
            if self._replies:
                self._submit(self._replies.pop(rng.randrange(len(self._replies))))

    def let_the_young_overtake(self, rng: Random) -> None:
        """Makes groups overdue: updates go by while a few old trajectories keep running."""
        self.sample(rng)
        for _ in range(rng.randint(1, 4) * self._spec.schedule.batch_size):
            self._answer_all()
            if runnable := self._runnable():
                self._finish(rng.choice(runnable[-3:]), rng.choice(_REWARDS))

    def stall_the_trainer(self, rng: Random) -> None:
        for _ in range(rng.choice([1, 2, 8]) * most_running(self._spec.schedule)):
            self._answer_all(but=lambda reply: isinstance(reply, saw.UpdateFinished))
            self.finish(rng)

    def stall_the_judge(self, rng: Random) -> None:
        for _ in range(rng.choice([1, 2, 8]) * most_running(self._spec.schedule)):
            self._answer_all(but=lambda reply: isinstance(reply, saw.GroupJudged))
            self.finish(rng)

    def skip_a_step(self, rng: Random) -> None:
        """Makes the update that is under way report a gradient that is not finite."""
        for place, reply in enumerate(self._replies):
            if isinstance(reply, saw.UpdateFinished):
                self._replies[place] = saw.UpdateFinished(reply.version, skipped=True)

    def load_slowly(self, rng: Random) -> None:
        """Delays one engine's weight load, while other work finishes and an engine may be lost."""
        slow = rng.choice(list(self.audit.engines) or [None])
        for _ in range(rng.randint(1, 3) * self._spec.schedule.batch_size):
            self._answer_all(but=lambda reply: _is_from(reply, slow))
            self.finish(rng)
        if rng.random() < 0.5:
            self.lose_an_engine(rng)

    def repeat_an_old_event(self, rng: Random) -> None:
        for event in rng.choices(self._history, k=8):
            self._submit_stale(event)

    def report_load(self, rng: Random) -> None:
        """Each engine reports twice, since work moves only if it is queued in both reports."""
        crowded = {engine: rng.random() < 0.5 for engine in self.audit.engines}
        for engine in 2 * list(crowded):
            here = [expected.id for expected in self.audit.running if expected.engine == engine]
            now = len(self._history)
            report = saw.EngineReported(
                engine=engine,
                uptime_s=now,
                paused_s=now * rng.uniform(0, 1),
                request_s=now * rng.uniform(0, 9),
                queued_s=now * rng.uniform(0, 3),
                sampled_tokens=now,
                fastest_step_s=rng.choice([0.0, 0.1]),
                free_tokens=0 if crowded[engine] else 1000,
                queued=tuple(here[-2:]) if crowded[engine] else (),
            )
            self._submit(report)

    def lose_an_engine(self, rng: Random) -> None:
        if self.audit.engines:
            lost = rng.choice(list(self.audit.engines))
            self._submit(saw.EngineLost(lost))
            for reply in [each for each in self._replies if _is_from(each, lost)]:
                self._replies.remove(reply)
                self._submit_stale(reply)
            if rng.random() < 0.7:
                self.add_an_engine(rng)

    def add_an_engine(self, rng: Random) -> None:
        self._joined += 1
        self._submit(saw.EngineJoined(self._joined - 1, takes_turns=self._joined % 3 > 0))

    def restart(self, rng: Random) -> None:
        self._restored = Scheduler(self._spec, self._ranking, snapshot=self._restored.snapshot())

    def crash(self, rng: Random) -> None:
        """Kills every process, loses all pending replies, and resumes the run.

        The reward code of some sources is changed before the resume.
        """
        self._replies.clear()
        self._resumes += 1
        self.restart(rng)
        edited = tuple(n for n in range(len(self._spec.sources)) if rng.random() < 0.3)
        groups = dict.fromkeys(each.group for each in self.audit.running)
        regradable = (each for each in groups if each.source in edited and rng.random() < 0.5)
        regraded = {e.id: rng.choice(_REWARDS) + 5 for group in regradable for e in group.held()}
        self._submit(saw.RunResumed(self._resumes, self._spec, edited, regraded))
        for _ in range(rng.randint(1, 2)):
            self.add_an_engine(rng)
        self._submit(saw.RunStarted())

    def drain(self) -> None:
        """Finishes the pending work with no more faults, one trajectory at a time in rank order."""
        audit, rng = self.audit, Random(0)
        self.add_an_engine(rng)
        pending_ids = set(audit.pending)
        for _ in range(5 * (len(pending_ids) + most_running(self._spec.schedule))):
            self._answer_all()
            if audit.end or not pending_ids & audit.pending.keys():
                break
            require(self._runnable(), "the scheduler never waits while nothing is on its way")
            self._finish(min(self._runnable(), key=lambda expected: expected.rank), rng.random())
        if audit.end and not audit.end.complete:
            outcomes = list(audit.outcomes.values())
            failing = outcomes.count(Outcome.FAILED) >= MAX_FAILED_GROUPS
            flat = outcomes.count(Outcome.NO_SIGNAL) >= MAX_BATCHES_WITHOUT_SIGNAL
            skips = sum(getattr(event, "skipped", False) for event in self._history)
            flat |= skips >= MAX_SKIPPED_STEPS
            require(failing or flat, "a run ends early only after many failures or no signal")
        require(audit.end or not pending_ids & audit.pending.keys(), "all admitted work ends")

    def _runnable(self) -> list[ExpectedTrajectory]:
        engines = self.audit.engines
        return [
            expected for expected in self.audit.running if engines.get(expected.engine) is not None
        ]

    def _sample(self, expected: ExpectedTrajectory) -> None:
        version, total = self.audit.engines[expected.engine], len(expected.versions) + 1
        assert version is not None
        self._submit(saw.TokensSampled(expected.id, expected.attempt, version, total, total + 10))

    def _finish(self, expected: ExpectedTrajectory, reward: float) -> None:
        self._sample(expected)
        self._submit(saw.TrajectoryFinished(expected.id, expected.attempt, reward, "ended"))

    def _answer_all(self, but: Callable[[saw.Event], bool] = lambda reply: False) -> None:
        while reply := next((each for each in self._replies if not but(each)), None):
            self._replies.remove(reply)
            self._submit(reply)

    def _submit(self, event: saw.Event) -> None:
        if self.audit.end:
            return
        decided = self._handle(event)
        self._history.append(event)
        self.audit.check(event, decided, self._core.ledger)
        self._replies += filter(None, map(self._reply_to, decided))
        if self._carried_first and decided:
            ranks = [
                (each.carried, each.rank) for each in self.audit.running if not each.group.is_eval
            ]
            last_carried = max((rank for carried, rank in ranks if carried), default=())
            is_ahead = all(carried or last_carried < rank for carried, rank in ranks)
            require(is_ahead, "carried work ranks ahead of fresh work")

    def _submit_stale(self, event: saw.Event) -> None:
        if not self.audit.end:
            before = self._core.snapshot()
            is_ignored = not self._handle(event) and self._core.snapshot() == before
            require(is_ignored, "a repeated or late event changes nothing")

    def _handle(self, event: saw.Event) -> list[do.Command]:
        decided = self._core.handle(event)
        is_same = self._restored.handle(event) == decided
        require(is_same, "a restored scheduler decides as the original does")
        return decided

    def _misses(self, draw: do.DrawTask) -> bool:
        """Now and then, a later training source has no task ready, and the first stands in."""
        sources = self._spec.sources
        is_trained = not (sources[0].eval or sources[draw.source].eval)
        return is_trained and draw.source > 0 and draw.index % 11 == 10

    def _reply_to(self, command: do.Command) -> saw.Event | None:
        match command:
            case do.DrawTask() if self._misses(command):
                return saw.TaskMissed(command.group, command.index, (0,))
            case do.DrawTask():
                task = command.index % (self._spec.sources[command.source].tasks or 10**9)
                return saw.TaskDrawn(command.group, command.index, f"task-{task}")
            case do.JudgeGroup():
                rng = Random(command.group)
                rewards = rng.choices([*_REWARDS * 5, nan, None], k=len(command.members))
                return saw.GroupJudged(command.group, tuple(rewards) * (rng.random() < 0.9))
            case do.StartUpdate():
                return saw.UpdateFinished(command.version + 1)
            case do.LoadWeights():
                return saw.WeightsLoaded(command.engine, command.version)
        return None
