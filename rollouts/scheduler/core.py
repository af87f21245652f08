"""The scheduler: a synchronous state machine from events to commands.

The same events always give the same commands, from the start or from a snapshot. Every admitted
trajectory is settled at most once. An event that is repeated, late, or from a superseded attempt
changes nothing.
"""

from collections.abc import Iterable, Mapping
from math import isfinite
from typing import assert_never

import msgspec
from msgspec.structs import replace

from rollouts.scheduler import commands, events
from rollouts.scheduler.advantages import ESTIMATORS, Estimator, rloo
from rollouts.scheduler.batches import SAME_REWARDS, PendingBatch
from rollouts.scheduler.config import SchedulerSpec
from rollouts.scheduler.dispatch import Dispatch
from rollouts.scheduler.follower import Follower
from rollouts.scheduler.intake import Intake
from rollouts.scheduler.ledger import Ledger
from rollouts.scheduler.policies import Barrier, Policy, choose_policy
from rollouts.scheduler.ranking import Ranking
from rollouts.scheduler.state import Outlook, Phase, State
from rollouts.scheduler.work import Group, LiveTrajectory

REVISION = 4
"""Raise this with any change that gives other commands for the same events."""

MAX_BATCHES_WITHOUT_SIGNAL = 20
MAX_FAILED_GROUPS = 20
MAX_SKIPPED_STEPS = 5


class Scheduler:
    def __init__(
        self,
        spec: SchedulerSpec,
        ranking: Ranking | None = None,
        policy: Policy | None = None,
        snapshot: bytes | None = None,
        estimator: Estimator | None = None,
    ) -> None:
        """`ranking` and `policy` take the place of those that `spec` implies.

        `estimator` gives the advantages while the spec names none that is built in.
        """
        self._policy = policy or choose_policy(spec.schedule)
        self._state = State(spec, Intake.of(spec))
        if snapshot is not None:
            state, kept = msgspec.msgpack.decode(snapshot, type=tuple[State, msgspec.Raw])
            self._state, self._policy = state, msgspec.msgpack.decode(kept, type=type(self._policy))
        self._work, self._intake = self._state.work, self._state.intake
        self._own_estimator = estimator or rloo
        self._apply_spec()
        self._commands: list[commands.Command] = []
        self._emit = self._commands.append
        self._dispatch = Dispatch(
            self._work, ranking or self._policy.ranking(), spec.schedule.overdue_age, self._emit
        )

    @property
    def version(self) -> int:
        return self._state.version

    @property
    def is_training(self) -> bool:
        return self._state.batch is not None

    @property
    def carried(self) -> int:
        """How many trajectories have been running at the start of an update."""
        return self._state.carried

    @property
    def concurrency(self) -> int:
        """The target number of running trajectories."""
        evaluating = self._spec.evaluating_per_engine * len(self._work.fleet.engines)
        return max(self._policy.concurrency(), evaluating)

    @property
    def ledger(self) -> Ledger:
        return self._work.ledger

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode((self._state, self._policy))

    def running(self) -> Mapping[int, LiveTrajectory]:
        """The running trajectories, by id. Callers must not change them."""
        return self._work.running

    def groups(self) -> Iterable[Group]:
        """The groups that have a running member. Callers must not change them."""
        return self._work.groups.values()

    def judging(self) -> Mapping[int, Group]:
        """The groups that wait for a judge, by id. Callers must not change them."""
        return self._work.judging

    def group_of(self, running: LiveTrajectory) -> Group:
        """The group of a running trajectory. Callers must not change it."""
        return self._work.groups[running.group]

    def outlook(self) -> Outlook:
        return self._state.outlook(self._policy)

    def holding_up_update(self) -> list[LiveTrajectory]:
        """An evaluation's last trajectories, if all have started and an update waits for them."""
        work, evaluation = self._work, self._intake.evaluation
        is_due = work.ready and not (work.active and self._policy.awaited(work))
        if not (evaluation and is_due and self.version < self._spec.updates):
            return []
        running = [each for each in work.running.values() if work.groups[each.group].is_eval]
        is_drawn = all(each.drawn == each.tasks for each in evaluation.scores.values())
        return running if is_drawn and len(running) == evaluation.active else []

    def unused_engine(self) -> int:
        """Returns an engine number that is higher than every one used so far."""
        fleet = self._work.fleet
        return max((*fleet.engines, *fleet.lost), default=-1) + 1

    def is_current(self, trajectory: int, attempt: int) -> bool:
        """Whether this attempt is running. Whatever any other attempt reports is discarded."""
        running = self._work.running.get(trajectory)
        return running is not None and running.attempt == attempt

    def follow(self, journal: Iterable[tuple[events.Event, list[commands.Command]]]) -> None:
        """Applies a journal that another revision wrote. The next event must be `RunResumed`."""
        follower = Follower(self._state)
        for event, decided in journal:
            follower.follow(event, decided)
        follower.finish()
        self._apply_spec()
        if isinstance(self._policy, Barrier):
            self._policy.pause_at = None  # the work in flight begins an iteration

    def handle(self, event: events.Event) -> list[commands.Command]:
        if not isinstance(event, events.AttemptEvent):
            self._apply(event)
        elif not self.is_current(event.trajectory, event.attempt):
            return []
        elif isinstance(event, events.TokensSampled):  # most events, and no decision hangs on it
            trajectory = self._work.running[event.trajectory]
            self._work.count_tokens(
                trajectory, event.version, event.total_tokens, event.context_tokens
            )
            return []
        elif isinstance(event, events.TrajectoryFinished):
            self._finish(self._work.running[event.trajectory], event.reward)
        else:
            self._fail(
                self._work.running[event.trajectory],
                event.reason,
                event.retryable,
                event.keeps_turns,
            )
        self._decide()
        decided = self._commands.copy()
        self._commands.clear()
        return decided

    def _apply_spec(self) -> None:
        self._spec = spec = self._state.spec
        self._work.use_estimator(ESTIMATORS.get(spec.advantage, self._own_estimator))
        self._work.refills = spec.schedule.refill

    def _apply(self, event: events.RunEvent) -> None:
        state, fleet = self._state, self._work.fleet
        match event:
            case events.TaskDrawn():
                if state.phase is not Phase.ENDED:
                    self._intake.receive(event, self._spec, self._emit)
            case events.TaskMissed():
                if state.phase is not Phase.ENDED:
                    self._intake.draw_elsewhere(event, self._emit)
            case events.GroupJudged():
                if group := self._work.judging.get(event.group):
                    self._judged(group, event)
            case events.EngineReported():
                engine = fleet.engines.get(event.engine)
                if engine and event.uptime_s > engine.report.uptime_s:
                    self._policy.observe(engine, event)
                    self._dispatch.relieve(event)
            case events.WeightsLoaded():
                if event.version == state.version:
                    fleet.loaded(event.engine)
            case events.UpdateFinished():
                if state.batch and event.version == state.version + 1:
                    self._finish_update(state.batch, event.skipped)
            case events.EngineJoined():
                is_new = fleet.join(event.engine, event.takes_turns)
                if is_new and state.may_sample(self._policy, event.takes_turns):
                    fleet.load(event.engine, state.version, "it has joined", self._emit)
            case events.EngineLost():
                fleet.lose(event.engine)
            case events.RunStarted():
                if state.phase is Phase.NEW:
                    self._load_weights()
            case events.RunResumed():
                if event.number > state.resumes:
                    self._resume(event)
            case _:
                assert_never(event)

    def _resume(self, event: events.RunResumed) -> None:
        state, fleet = self._state, self._work.fleet
        state.resumes = event.number
        state.spec = event.spec
        self._apply_spec()
        for engine in list(fleet.engines):
            fleet.lose(engine)
        for source in event.new_rewards:
            self._change_reward(source, event.regraded)
        self._intake.draw_again(self._emit)
        for group in self._work.judging.values():
            self._emit(group.to_judge("it had not been judged as the run stopped"))
        if state.phase is Phase.ENDED:
            state.batches_without_signal = state.skipped_steps = state.failures_in_a_row = 0
            self._work.flat_in_a_row = 0
        if state.batch:
            reason = "it had not been committed as the run stopped"
            self._emit(replace(state.batch.update(self._spec), reason=reason))
        else:
            state.phase = Phase.NEW

    def _change_reward(self, number: int, regraded: Mapping[int, float]) -> None:
        """Switches a source to new reward code, so that no baseline mixes old and new rewards."""
        work, source = self._work, self._intake.sources.get(number)
        if source is None or source.is_distilled:
            return
        source.rewarded, source.mean_reward, source.has_new_reward = 0, 0.0, True
        groups = (*work.groups.values(), *work.judging.values(), *self._intake.drawn)
        for group in (each for each in groups if each.source == number):
            held = [] if group.is_judged else group.held  # or they have no reward yet
            if all(each.id in regraded for each in held):
                for member in held:
                    member.reward = regraded[member.id]
                    source.record(member.reward)
            else:
                work.split(group, self._emit, "its siblings will be graded by other code")
            group.follows_mean, group.prior = True, source.mean_reward
            if group.frozen is not None:
                group.frozen = {}

    def _decide(self) -> None:
        state = self._state
        if state.phase is Phase.LOADING and not self._work.fleet.loading:
            state.phase = Phase.SAMPLING
            if state.evaluation_is_due():
                state.evaluated = state.version
                self._intake.begin_evaluation(self._spec, state.version)
        if self._intake.evaluation:
            self._intake.draw_for_evaluation(self._spec.eval.samples, self.concurrency, self._emit)
        most_flat = MAX_BATCHES_WITHOUT_SIGNAL * self._spec.schedule.groups_per_update
        # An update waits for an evaluation, whose engines must stay on one version.
        while state.phase is Phase.SAMPLING and not self._intake.evaluation:
            if state.version >= self._spec.updates:
                self._end(True, f"reached version {state.version}")
            elif batch := self._policy.next_batch(self._work, state.version, self._emit):
                self._start_update(batch)
            elif (flat := self._work.flat_in_a_row) >= most_flat:
                self._end(
                    False, f"{flat} groups in a row had no signal: {SAME_REWARDS.format(last='')}"
                )
            else:
                break
        # Not while loading, or the first engine to finish would get everything.
        if state.phase is not Phase.LOADING and state.engines_sample(self._policy):
            self._admit()
            if self._intake.drawn:
                self._dispatch.start_groups(self._intake.drawn)
            if self._work.fleet.stranded and not self._work.fleet.loading:
                self._dispatch.rescue()

    def _admit(self) -> None:
        state, schedule = self._state, self._spec.schedule
        if state.version + (state.phase is Phase.TRAINING) >= self._spec.updates:
            return
        limit = max(MAX_FAILED_GROUPS, 2 * schedule.groups_per_update) * schedule.group_size
        if state.failures_in_a_row < limit:
            for _ in range(self._policy.groups_to_admit(self._work, state.version)):
                self._intake.draw_for_training(schedule.group_size, self._emit)
                self._work.active += schedule.group_size
        # Failures come back faster than slow successes do, so running work gets its chance first.
        elif not self._work.active and state.phase is Phase.SAMPLING:
            count, last = state.failures_in_a_row, state.last_failure
            self._end(False, f"{count} trajectories in a row failed, the last: {last}")

    def _finish(self, trajectory: LiveTrajectory, reward: float) -> None:
        if not isfinite(reward):
            self._fail(trajectory, f"its reward is {reward}", retryable=True)
            return
        group = self._work.groups[trajectory.group]
        if not group.is_judged:
            self._count(group, reward)
        self._work.finish(trajectory, reward, self._emit)
        self._dispatch.rank_again(group, "a sibling finished")

    def _fail(
        self, trajectory: LiveTrajectory, reason: str, retryable: bool, keeps_turns: bool = False
    ) -> None:
        if retryable and trajectory.attempt <= self._spec.retries:
            self._dispatch.retry(trajectory, reason, keeps_turns)
            return
        group = self._work.groups[trajectory.group]
        self._count(group, None, reason)
        self._work.fail(trajectory, reason, self._emit)
        self._dispatch.rank_again(group, "a sibling failed")

    def _judged(self, group: Group, event: events.GroupJudged) -> None:
        given = (each for each in event.rewards if each is not None)
        is_valid = len(event.rewards) == len(group.held) and all(map(isfinite, given))
        rewards = event.rewards if is_valid else (None,) * len(group.held)
        failure = (event.failure or f"the judge gave {event.rewards}") * (None in rewards)
        for reward in rewards:
            self._count(group, reward, failure)
        self._work.judged(group, rewards, failure, self._emit)

    def _count(self, group: Group, reward: float | None, failure: str = "") -> None:
        """Records a member's reward. None means that the member failed."""
        state = self._state
        if not group.is_eval:
            state.failures_in_a_row = (state.failures_in_a_row + 1) * (reward is None)
            state.last_failure = failure or state.last_failure
        self._intake.record(group, reward, self._spec.curriculum.pass_reward)

    def _start_update(self, batch: PendingBatch) -> None:
        state = self._state
        for number, source in self._intake.sources.items():
            source.update_lead(self._work.unreleased.get(number, 0))
        if not batch.has_signal(self._spec):
            batch.settle(self._spec, self._work, self._emit)
            state.batches_without_signal += 1
            if (count := state.batches_without_signal) == MAX_BATCHES_WITHOUT_SIGNAL:
                self._end(False, f"{count} batches in a row had no signal: {batch.why_no_signal()}")
            return
        state.batches_without_signal = 0
        state.batch, state.phase = batch, Phase.TRAINING
        if not self._policy.samples_while_training():
            colocated = self._spec.schedule.placement == "colocated"
            only_shared = state.may_sample(self._policy, takes_turns=False)
            self._work.fleet.pause_shared()
            self._emit(commands.PauseEngines(colocated, "an update starts", only_shared))
        self._emit(batch.update(self._spec))
        state.carried += self._dispatch.carry(state.version)

    def _finish_update(self, batch: PendingBatch, skipped: bool) -> None:
        state = self._state
        batch.settle(self._spec, self._work, self._emit, skipped)
        state.batch, state.version = None, state.version + 1
        state.skipped_steps = (state.skipped_steps + 1) * skipped
        if state.skipped_steps < min(MAX_SKIPPED_STEPS, self._spec.updates):
            self._load_weights()
        else:
            problem = f"the gradient was not finite in {state.skipped_steps} updates in a row"
            self._end(False, f"{problem}. Check the scale of the rewards, and the learning rate")

    def _load_weights(self) -> None:
        state, fleet = self._state, self._work.fleet
        evaluates = self._intake.evaluation or state.evaluation_is_due()
        if state.version >= self._spec.updates and not evaluates:
            self._end(True, f"reached version {state.version}")
            return
        state.phase = Phase.LOADING
        for engine in fleet.engines:
            fleet.load(engine, state.version, "it is the newest version", self._emit)

    def _end(self, complete: bool, reason: str) -> None:
        self._state.phase = Phase.ENDED
        self._emit(commands.EndRun(complete, reason))
