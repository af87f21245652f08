"""Tells each running trajectory where it samples, and with what rank."""

from rollouts.scheduler.commands import Emit, Rank, RankTrajectory, StartTrajectory
from rollouts.scheduler.events import EngineReported
from rollouts.scheduler.ranking import Ranking, Standing
from rollouts.scheduler.work import Group, LiveTrajectory, Work

_EVALUATION, _TRAINING = 0, 1
"""The first term of a rank. The next update waits for an evaluation, so that goes first."""


class Dispatch:
    def __init__(self, work: Work, ranking: Ranking, release_age: int, emit: Emit) -> None:
        self._work = work
        self._ranking = ranking
        self._release_age = release_age
        self._emit = emit

    def start_groups(self, groups: list[Group]) -> None:
        """Starts the groups and empties the list, if any engine has the newest weights."""
        for group in groups:
            engine = self._work.fleet.least_loaded()
            if engine is None:
                return
            self._work.admit(group, engine)
            for trajectory in self._work.running_in(group):
                self._start(trajectory, "its group is admitted, on the engine with the least work")
        groups.clear()

    def retry(self, trajectory: LiveTrajectory, cause: str, keeps_turns: bool) -> None:
        trajectory.attempt += 1
        if not keeps_turns:
            self._work.discard_tokens(trajectory)
        what = "its failed call is repeated" if keeps_turns else "it is retried"
        self._start(trajectory, f"{what}, because {cause}", keeps_turns)

    def rank_again(self, group: Group, reason: str) -> None:
        for trajectory in self._work.running_in(group):
            rank = self._rank(trajectory, group)
            if trajectory.rank != rank:
                trajectory.rank = rank
                self._emit(RankTrajectory(trajectory.id, rank, reason))

    def carry(self, version: int) -> int:
        """Re-ranks the work that an update carries. Returns how many are newly carried."""
        first_time = 0
        for number in self._work.changed:
            group = self._work.groups[number]
            if group.carried_from is None:
                group.carried_from = version
                first_time += group.running
            self.rank_again(group, f"it is carried past the update from version {version}")
        self._work.changed.clear()
        return first_time

    def relieve(self, report: EngineReported) -> None:
        """Moves long-queued trajectories. A short wait costs less than moving a prefix."""
        work = self._work
        for number in work.fleet.note(report):
            trajectory = work.running[number]
            engine = work.fleet.take_room(trajectory.context_tokens)
            if engine is not None:
                reason = f"engine {report.engine} kept it waiting, and this one has room"
                work.move(trajectory, engine, reason, self._emit)

    def rescue(self) -> None:
        work = self._work
        if work.fleet.least_loaded() is not None:
            for number in list(work.fleet.stranded):
                trajectory, engine = work.running[number], work.fleet.least_loaded()
                assert engine is not None
                work.move(trajectory, engine, f"engine {trajectory.engine} is lost", self._emit)

    def _start(self, trajectory: LiveTrajectory, reason: str, keeps_turns: bool = False) -> None:
        group = self._work.groups[trajectory.group]
        rank = trajectory.rank = self._rank(trajectory, group)
        self._emit(
            StartTrajectory(
                trajectory.id,
                group.id,
                trajectory.attempt,
                trajectory.engine,
                rank,
                reason,
                keeps_turns,
            )
        )

    def _rank(self, trajectory: LiveTrajectory, group: Group) -> Rank:
        if group.is_eval:
            return (_EVALUATION, group.id)
        oldest = group.oldest_version
        standing = Standing(
            group=group.order,
            place=trajectory.id - group.members[0],
            source=group.source,
            task=group.task,
            carried_from=group.carried_from,
            overdue_at=None if oldest is None else oldest + self._release_age,
            split=group.frozen is not None,
            running_in_group=group.running,
            sampled_tokens=trajectory.tokens,
            context_tokens=trajectory.context_tokens,
            longest_sibling_tokens=group.longest_finished,
        )
        return (_TRAINING, *self._ranking(standing))
