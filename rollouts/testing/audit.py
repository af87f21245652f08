"""Checks a scheduler's invariants, using only its events and commands."""

from collections import Counter, defaultdict
from math import isclose, isfinite
from statistics import fmean

from msgspec.structs import asdict

from rollouts.scheduler import commands as do
from rollouts.scheduler import events as saw
from rollouts.scheduler.admission import most_running
from rollouts.scheduler.config import SchedulerSpec
from rollouts.scheduler.ledger import Ledger, Outcome
from rollouts.testing.expected import ExpectedGroup, ExpectedTrajectory, require


class Audit:
    def __init__(self, spec: SchedulerSpec) -> None:
        self.pending: dict[int, ExpectedTrajectory] = {}
        self.outcomes: dict[int, Outcome] = {}
        self.engines: dict[int, int | None] = {}
        """The live engines, and the version that each has loaded."""
        self.version = 0
        self.end: do.EndRun | None = None
        self._spec, self._schedule = spec, spec.schedule
        self._is_rollover = spec.schedule.policy == "rollover" and spec.schedule.max_staleness != 0
        self._limit = most_running(spec.schedule) if self._is_rollover else spec.schedule.batch_size
        self._groups: dict[int, ExpectedGroup] = {}
        self._judging: set[ExpectedGroup] = set()
        self._sources: dict[int, int] = {}
        self._rewards: dict[int, list[float]] = defaultdict(list)
        self._changed: set[int] = set()
        self._training: set[int] | None = None
        self._takes_turns: dict[int, bool] = {}
        self._evaluated: set[tuple[int, int]] = set()

    @property
    def running(self) -> list[ExpectedTrajectory]:
        return [each for each in self.pending.values() if each.running]

    def check(self, event: saw.Event, decided: list[do.Command], ledger: Ledger) -> None:
        """`event` must be new: neither a repeat, nor from an attempt that is over."""
        finished_update = self._training if isinstance(event, saw.UpdateFinished) else None
        self._apply_event(event)
        if isinstance(event, saw.RunResumed):
            decided = self._without_repeated_update(decided)
        if self._is_rollover and any(_takes_batch(each, finished_update) for each in decided):
            self._resolve_overdue()
        for command in decided:
            require(command.reason, "every decision carries its reason")
            require(not self.end, "nothing is decided after the end")
            self._check_command(command)
        self._check_ledger(ledger)
        self._check_bounds()

    def _apply_event(self, event: saw.Event) -> None:
        match event:
            case saw.TaskDrawn():
                source = self._sources[event.group]
                prior = fmean(self._rewards[source] or [0.0])
                spec = self._spec.sources[source]
                self._groups[event.group] = ExpectedGroup(
                    source, spec.eval, prior, spec.distilled, spec.judged
                )
                is_unrewarded = source in self._changed and not self._rewards[source]
                self._groups[event.group].follows_mean = is_unrewarded
            case saw.TokensSampled():
                self._count_token(self.pending[event.trajectory], event.version)
            case saw.TrajectoryFinished() if isfinite(event.reward):
                expected = self.pending[event.trajectory]
                if expected.group.is_judged:
                    expected.running, expected.awaits_judge = False, True
                else:
                    self._reward(expected, event.reward)
            case saw.GroupJudged():
                self._judged(self._groups[event.group], event)
            case saw.TrajectoryFinished() | saw.AttemptFailed():
                expected = self.pending[event.trajectory]
                if expected.attempt > self._spec.retries or not getattr(event, "retryable", True):
                    self._stop(expected, Outcome.FAILED)
                keeps_turns = getattr(event, "keeps_turns", False) and not expected.due
                expected.running, expected.versions = False, expected.versions * keeps_turns
            case saw.UpdateFinished():
                for number in (self._training or ()) if event.skipped else ():
                    self.pending[number].due = Outcome.NO_SIGNAL
                self.version, self._training = event.version, None
            case saw.EngineJoined():
                self.engines[event.engine] = None
                self._takes_turns[event.engine] = event.takes_turns
            case saw.EngineLost():
                del self.engines[event.engine]
            case saw.RunResumed():
                self.engines.clear()
                self._judging.clear()
                for source in event.new_rewards:
                    self._change_reward(source, event.regraded)
            case saw.WeightsLoaded():
                self.engines[event.engine] = max(event.version, self.engines[event.engine] or 0)

    def _without_repeated_update(self, decided: list[do.Command]) -> list[do.Command]:
        updates = [each for each in decided if isinstance(each, do.StartUpdate)]
        batches = [{member.trajectory for member in each.members} for each in updates]
        expected = [] if self._training is None else [self._training]
        require(batches == expected, "an update that a crash cut short is made again")
        return [each for each in decided if each not in updates]

    def _change_reward(self, source: int, regraded: dict[int, float]) -> None:
        if self._spec.sources[source].eval or self._spec.sources[source].distilled:
            return
        self._rewards[source], self._changed = [], self._changed | {source}
        for group in (each for each in self._groups.values() if each.source == source):
            held = group.held()
            if all(each.id in regraded for each in held):
                for expected in held:
                    expected.reward = regraded[expected.id]
                    self._rewards[source].append(expected.reward)
            else:
                group.freeze()
                for expected in held:
                    expected.old_advantage = expected.true_advantage()
            group.follows_mean = True
            group.prior = fmean(self._rewards[source] or [0.0])
            group.frozen = None if group.frozen is None else {}

    def _count_token(self, expected: ExpectedTrajectory, version: int) -> None:
        require(
            version >= max(expected.versions, default=0), "a trajectory's versions never go back"
        )
        expected.versions.append(version)
        if expected.group.is_eval:
            require(version == self.version, "an evaluation is sampled wholly on one version")

    def _reward(self, expected: ExpectedTrajectory, reward: float) -> None:
        expected.reward = reward
        if expected.group.follows_mean:
            expected.group.prior = fmean(self._rewards[expected.group.source] or [reward])
        self._rewards[expected.group.source].append(reward)
        self._stop(expected, Outcome.COLLECTED if expected.group.is_eval else None)

    def _judged(self, group: ExpectedGroup, event: saw.GroupJudged) -> None:
        self._judging.remove(group)
        is_valid = event.rewards and all(each is None or isfinite(each) for each in event.rewards)
        for place, expected in enumerate(group.to_judge()):
            if is_valid and (reward := event.rewards[place]) is not None:
                self._reward(expected, reward)
            else:
                self._stop(expected, Outcome.FAILED)

    def _stop(self, expected: ExpectedTrajectory, due: Outcome | None) -> None:
        expected.running, expected.awaits_judge, expected.due = False, False, due
        if not any(member.running or member.awaits_judge for member in expected.group.members):
            expected.group.freeze()

    def _resolve_overdue(self) -> None:
        cutoff, overdue = self.version - self._schedule.overdue_age, self._schedule.overdue
        for expected in list(self.pending.values()):
            if expected.group.is_overdue(cutoff):
                require(overdue != "wait", "under wait, no update passes an overdue group")
                if overdue == "split":
                    expected.group.freeze()
                elif overdue == "drop" and not (expected.due or expected.has_left_group):
                    expected.due = Outcome.DROPPED

    def _check_command(self, command: do.Command) -> None:
        match command:
            case do.DrawTask():
                self._sources[command.group] = command.source
            case do.StartTrajectory():
                self._start(command)
            case do.RankTrajectory():
                self._require_running(command.trajectory).rank = command.rank
            case do.MoveTrajectory():
                self._place(self._require_running(command.trajectory), command.engine)
            case do.CancelTrajectory():
                self._require_running(command.trajectory).running = False
            case do.JudgeGroup():
                group = self._groups[command.group]
                is_whole = command.members == tuple(each.id for each in group.to_judge())
                require(is_whole and group not in self._judging, "a whole group is judged once")
                self._judging.add(group)
            case do.ReleaseTrajectory():
                self._release(command)
            case do.SettleTrajectory():
                self._settle(command)
            case do.StartUpdate():
                self._update(command)
            case do.PauseEngines():
                for engine in self.engines:
                    if self._takes_turns[engine] or not command.only_shared:
                        self.engines[engine] = None
            case do.LoadWeights():
                require(command.version == self.version, "an engine's versions never go back")
            case do.RecordEvaluation():
                tasks = self._spec.sources[command.source].tasks or 0
                is_whole = command.finished + command.failed == tasks * self._spec.eval.samples
                require(is_whole, "an evaluation covers each of its tasks")
                evaluation = (command.version, command.source)
                require(evaluation not in self._evaluated, "a version is evaluated once")
                self._evaluated.add(evaluation)
            case do.EndRun():
                if command.complete:
                    require(self.version == self._spec.updates, "a run ends at its last version")
                    self._check_evaluated(is_due=True)
                self.end = command

    def _require_running(self, trajectory: int) -> ExpectedTrajectory:
        expected = self.pending.get(trajectory)
        require(expected and expected.running, "only a running trajectory gets orders")
        return self.pending[trajectory]

    def _start(self, command: do.StartTrajectory) -> None:
        require(command.trajectory not in self.outcomes, "a settled trajectory never runs again")
        if command.trajectory not in self.pending:
            expected = ExpectedTrajectory(command.trajectory, self._groups[command.group])
            expected.group.members.append(expected)
            self.pending[expected.id] = expected
            self._place(expected, command.engine)
            require(
                expected.engine == expected.group.members[0].engine, "siblings start on one engine"
            )
        expected = self.pending[command.trajectory]
        is_next = command.attempt == expected.attempt + 1
        require(
            is_next and not (expected.running or expected.due), "only a failed attempt is retried"
        )
        expected.attempt, expected.rank, expected.running = command.attempt, command.rank, True

    def _place(self, expected: ExpectedTrajectory, engine: int) -> None:
        is_open = self.engines.get(engine) == self.version
        require(is_open, "work goes only to a live, unpaused engine with the newest version")
        expected.engine = engine

    def _release(self, command: do.ReleaseTrajectory) -> None:
        expected = self.pending[command.trajectory]
        frozen = expected.group.frozen
        require(expected.advantage is None, "nothing is released twice")
        require(not expected.group.is_eval, "evaluation work is never trained")
        require(expected.reward is not None, "nothing is released without a valid reward")
        if expected.group.is_distilled:
            require(command.advantage is None, "a distilled trajectory has no advantage")
            expected.advantage = 0.0
            return
        require(frozen is not None, "a group is released only when it is complete or overdue")
        is_right = command.advantage is not None and isclose(
            command.advantage, expected.true_advantage(), abs_tol=1e-12
        )
        require(is_right, "an advantage is the reward less the frozen leave-one-out baseline")
        is_in_set = expected.id in (frozen or {}) or expected.old_advantage is not None
        require(command.in_baseline == is_in_set, "a frozen set never changes")
        expected.advantage = command.advantage

    def _settle(self, command: do.SettleTrajectory) -> None:
        require(command.trajectory in self.pending, "a trajectory has one outcome")
        expected = self.pending.pop(command.trajectory)
        if not expected.due and expected.advantage is not None and not self._has_signal(expected):
            expected.due = Outcome.NO_SIGNAL
        require(
            command.outcome == expected.due,
            f"trajectory {expected.id} is {expected.due or 'pending'}",
        )
        require(
            expected.id not in (self._training or ()), "nothing is settled before its update ends"
        )
        require(not expected.running, "nothing is settled while it runs")
        self.outcomes[expected.id] = command.outcome

    def _has_signal(self, expected: ExpectedTrajectory) -> bool:
        bound = self._schedule.max_staleness
        young = expected.tokens_since(0 if bound is None else self.version - bound)
        return bool(young) and (expected.group.is_distilled or abs(expected.advantage or 0) >= 1e-9)

    def _update(self, update: do.StartUpdate) -> None:
        in_turn = update.version == self.version and self._training is None
        require(in_turn, "updates follow one another, each from the newest version")
        bound = self._schedule.max_staleness
        oldest = 0 if bound is None else self.version - bound
        require(update.oldest_version == oldest, "no token in the loss is past max_staleness")
        self._check_evaluated(is_due=self.version % self._spec.eval.every == 0)
        self._training = {member.trajectory for member in update.members}
        for member in update.members:
            expected = self.pending.get(member.trajectory)
            require(expected and not expected.batched, "nothing is trained twice")
            expected = self.pending[member.trajectory]
            require(member.advantage == expected.advantage, "a released advantage is final")
            require(member.in_loss == self._has_signal(expected), "the loss has what has a signal")
            expected.batched, expected.due = (
                True,
                Outcome.TRAINED if member.in_loss else Outcome.NO_SIGNAL,
            )
        batch = [self.pending[each] for each in self._training]
        tokens = sum(len(expected.versions) for expected in batch)
        require(update.sampled_tokens == tokens, "each token is counted once")
        if self._is_rollover:
            self._check_taken(batch)
        for expected in self.running:
            expected.carried = True

    def _check_taken(self, batch: list[ExpectedTrajectory]) -> None:
        require(len(batch) >= self._schedule.batch_size, "an update has a whole batch")
        cutoff = self.version - self._schedule.overdue_age
        youngest = max(cutoff, *(expected.versions[0] for expected in batch))
        for expected in self.pending.values():
            if expected.advantage is not None and not expected.batched:
                require(expected.versions[0] > cutoff, "no ready work grows late by waiting")
                require(expected.versions[0] >= youngest, "the oldest ready work is trained first")

    def _check_evaluated(self, is_due: bool) -> None:
        for number, source in enumerate(self._spec.sources):
            if source.eval:
                was_done = (self.version, number) in self._evaluated
                require(was_done == is_due, "a version is evaluated when that is due")

    def _check_ledger(self, ledger: Ledger) -> None:
        counted = Counter[str](self.outcomes.values())
        counted.update(pending=len(self.pending), admitted=len(self.pending) + len(self.outcomes))
        require(Counter(asdict(ledger)) == counted, "the ledger balances")
        for expected in self.pending.values():
            if expected.batched:
                require(expected.id in (self._training or ()), "an update settles its trajectories")
            elif expected.awaits_judge:
                is_asked = expected.group in self._judging
                require(is_asked == bool(expected.group.to_judge()), "a whole group is judged")
            elif expected.reward is None:
                require(
                    expected.running and not expected.due, "unfinished work runs, or is settled"
                )
            else:
                is_released = expected.advantage is not None
                is_due = (
                    expected.group.frozen is not None or expected.group.is_distilled or expected.due
                )
                require(is_released == bool(is_due), "work is released as its group freezes")

    def _check_bounds(self) -> None:
        schedule, limit = self._schedule, self._limit
        running = Counter(expected.group.is_eval for expected in self.running)
        require(running[False] <= limit, "running work is bounded")
        require(running[True] < limit + self._spec.eval.samples, "evaluation work is bounded")
        trainable = (expected for expected in self.pending.values() if not expected.group.is_eval)
        waiting = sum(not (expected.running or expected.batched) for expected in trainable)
        most = schedule.batch_size + schedule.group_size * limit
        require(waiting <= most, "work that waits for the trainer is bounded")


def _takes_batch(command: do.Command, finished_update: set[int] | None) -> bool:
    """Whether the command takes a new batch. One with no signal is settled without an update."""
    if isinstance(command, do.SettleTrajectory):
        return command.trained_at is not None and command.trajectory not in (finished_update or ())
    return isinstance(command, do.StartUpdate)
