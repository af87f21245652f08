"""Brings the scheduler's state up to date from a journal that another revision wrote.

It decides nothing: each stored event is taken as a fact, and each stored command as done. What no
command records is left for the resumed scheduler to work out again: engines, ranks, the evidence
for admission, the counts that end a run, and splits that released nobody.
"""

import heapq
from collections.abc import Sequence
from math import isfinite

from rollouts.scheduler import commands, events
from rollouts.scheduler.batches import PendingBatch
from rollouts.scheduler.ledger import Outcome
from rollouts.scheduler.state import Phase, State
from rollouts.scheduler.work import Group, LiveTrajectory

_NO_ENGINE = -1


class Follower:
    def __init__(self, state: State) -> None:
        self._state, self._work, self._intake = state, state.work, state.intake
        self._groups = self._work.groups | self._work.judging
        self._held = {e.id: e for group in self._groups.values() for e in group.held}
        self._ready = {each.id: each for _, _, each in self._work.ready}
        for engine in list(self._work.fleet.engines):
            self._work.fleet.lose(engine)

    def follow(self, event: events.Event, decided: Sequence[commands.Command]) -> None:
        self._take_event(event, decided)
        for command in decided:
            self._take_command(command)

    def finish(self) -> None:
        """Leaves the state as `RunResumed` expects to find it."""
        self._work.ready = [(min(e.by_version, default=0), e.id, e) for e in self._ready.values()]
        heapq.heapify(self._work.ready)
        self._state.phase = Phase.TRAINING if self._state.batch else Phase.NEW

    def _take_event(self, event: events.Event, decided: Sequence[commands.Command]) -> None:
        state, work = self._state, self._work
        if isinstance(event, events.AttemptEvent):
            running = work.running.get(event.trajectory)
            if running is None or running.attempt != event.attempt:
                return
        match event:
            case events.TokensSampled():
                counts = (event.version, event.total_tokens, event.context_tokens)
                work.count_tokens(work.running[event.trajectory], *counts)
            case events.TrajectoryFinished() if isfinite(event.reward):
                self._hold(work.running[event.trajectory], event.reward)
            case events.TaskDrawn() if draw := self._intake.draws.get(event.group):
                is_passed = any(
                    isinstance(e, commands.DrawTask) and e.group == event.group for e in decided
                )
                if draw.index == event.index and not is_passed:
                    self._intake.accept(event, state.spec)
            case events.GroupJudged() if group := work.judging.pop(event.group, None):
                work.keep_places(group, -len(group.held))
                settled = (each for each in decided if isinstance(each, commands.SettleTrajectory))
                failed = {each.trajectory for each in settled if each.outcome is Outcome.FAILED}
                for member, reward in zip(group.held, event.rewards, strict=False):
                    if reward is not None and member.id not in failed:
                        self._reward(member, group, reward)
            case events.UpdateFinished() if state.batch and event.version == state.version + 1:
                self._ready |= {each.id: each for each in state.batch.trajectories}
                state.batch, state.version = None, event.version
            case events.EngineJoined() | events.EngineLost():
                work.fleet.lose(event.engine)  # so that its number is not given again
            case events.RunResumed() if event.number > state.resumes:
                state.resumes, state.spec = event.number, event.spec

    def _take_command(self, command: commands.Command) -> None:
        state, work = self._state, self._work
        match command:
            case commands.DrawTask():
                self._draw(command)
            case commands.StartTrajectory():
                self._start(command)
            case commands.JudgeGroup() if command.group not in work.judging:
                group = work.judging[command.group] = self._groups[command.group]
                group.held = [self._held[each] for each in command.members]
                work.keep_places(group, len(group.held))
            case commands.ReleaseTrajectory():
                self._release(command)
            case commands.SettleTrajectory():
                self._settle(command)
            case commands.StartUpdate() if state.batch is None:
                members = [self._ready.pop(each.trajectory) for each in command.members]
                state.batch = PendingBatch(command.version, members, command.reason)
                for group in work.groups.values():
                    if group.carried_from is None:
                        group.carried_from = command.version
                        state.carried += group.running
            case commands.RecordEvaluation():
                state.evaluated, self._intake.evaluation = command.version, None

    def _draw(self, command: commands.DrawTask) -> None:
        state, intake = self._state, self._intake
        source, is_new = intake.sources.get(command.source), command.group not in intake.draws
        size = state.spec.schedule.group_size if source else state.spec.eval.samples
        if is_new:
            intake.add_draw(command.source, command.index, size)
        draw = intake.draws[command.group]
        is_moved = draw.source != command.source
        draw.source, draw.index = command.source, command.index
        if source:
            source.cursor = max(source.cursor, command.index + 1)
            source.admitted += size * (is_new or is_moved)
            self._work.active += size * is_new
        elif is_new:
            if intake.evaluation is None:
                state.evaluated = state.version
                intake.begin_evaluation(state.spec, state.version)
            assert intake.evaluation
            intake.evaluation.scores[command.source].drawn += 1
            intake.evaluation.active += size

    def _start(self, command: commands.StartTrajectory) -> None:
        for group in [each for each in self._intake.drawn if each.id == command.group]:
            self._intake.drawn.remove(group)
            self._groups[group.id] = group
            self._work.admit(group, _NO_ENGINE)
        trajectory = self._work.running[command.trajectory]
        trajectory.attempt, trajectory.rank = command.attempt, command.rank
        if not command.keeps_turns:
            self._work.discard_tokens(trajectory)

    def _hold(self, trajectory: LiveTrajectory, reward: float) -> None:
        group, trajectory.reward = self._work.stop(trajectory), reward
        group.longest_finished = max(group.longest_finished or 0, trajectory.tokens)
        group.held.append(trajectory)
        self._held[trajectory.id] = trajectory
        if not group.is_judged:
            self._reward(trajectory, group, reward)

    def _reward(self, trajectory: LiveTrajectory, group: Group, reward: float) -> None:
        trajectory.reward = reward
        self._intake.record(group, reward, self._state.spec.curriculum.pass_reward)

    def _release(self, command: commands.ReleaseTrajectory) -> None:
        trajectory = self._ready[command.trajectory] = self._held[command.trajectory]
        group = self._leave_group(trajectory)
        if command.advantage is None:
            trajectory.is_distilled = True
            self._work.date_again(group)
            return
        trajectory.advantage = command.advantage
        if group.frozen is None:
            self._work.unlist(group)
            self._work.stragglers += group.running
            group.frozen = {}
        if command.in_baseline:
            group.frozen[trajectory.id] = trajectory.reward

    def _settle(self, command: commands.SettleTrajectory) -> None:
        work, number = self._work, command.trajectory
        work.ledger.settle(command.outcome)
        if self._ready.pop(number, None):
            return
        if trajectory := work.running.get(number):
            work.discard_tokens(trajectory)
            work.stop(trajectory).held.append(trajectory)
            self._held[number] = trajectory
        group = self._leave_group(self._held[number])
        work.date_again(group)
        if command.outcome is Outcome.FAILED:
            self._intake.record(group, None, 0.0)

    def _leave_group(self, trajectory: LiveTrajectory) -> Group:
        group = self._groups[self._held.pop(trajectory.id).group]
        group.held = [each for each in group.held if each is not trajectory]
        self._work.unreleased[group.source] -= 1
        return group
