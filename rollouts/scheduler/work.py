"""The admitted trajectories that have no outcome yet, and how they leave their groups.

A trajectory runs, is held until its group's baseline set freezes, is ready, and then is settled.
The set freezes once, when the group completes or is split, and never changes afterwards: a
baseline that waited for a member, or saw later siblings, would depend on that member's actions.
"""

import heapq
from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct, field

from rollouts.scheduler.advantages import MIN_ADVANTAGE, Estimator, others_of, rloo
from rollouts.scheduler.commands import (
    CancelTrajectory,
    Emit,
    JudgeGroup,
    MoveTrajectory,
    Rank,
    ReleaseTrajectory,
    SettleTrajectory,
)
from rollouts.scheduler.fleet import Fleet
from rollouts.scheduler.ledger import Ledger, Outcome


class LiveTrajectory(Struct, gc=False):
    id: int
    group: int
    engine: int
    attempt: int = 1
    rank: Rank = ()
    tokens: int = 0
    context_tokens: int = 0
    by_version: dict[int, int] = {}
    """How many of its tokens each version sampled, the oldest first."""
    reward: float = 0.0
    advantage: float = 0.0
    is_distilled: bool = False

    def tokens_since(self, oldest_version: int) -> int:
        return sum(count for each, count in self.by_version.items() if each >= oldest_version)


class Group(Struct, gc=False, kw_only=True):
    id: int
    source: int
    task: str
    members: tuple[int, ...]
    is_eval: bool
    prior: float
    """The source's mean reward at admission: the baseline where no sibling is in the set."""
    follows_mean: bool = False
    """Whether `prior` tracks the source's running mean, because the reward code has changed."""
    is_distilled: bool = False
    is_judged: bool = False
    order: int = 0
    """The group's place in start order, which follows the ids unless a task is slow to arrive."""
    running: int = 0
    held: list[LiveTrajectory] = []
    frozen: dict[int, float] | None = None
    oldest_version: int | None = None
    carried_from: int | None = None
    """The version of the first update that began while the group was unfinished."""
    longest_finished: int | None = None

    def to_judge(self, reason: str) -> JudgeGroup:
        return JudgeGroup(self.id, tuple(member.id for member in self.held), reason)


class Work(Struct, dict=True):
    ledger: Ledger = field(default_factory=Ledger)
    fleet: Fleet = field(default_factory=Fleet)
    running: dict[int, LiveTrajectory] = {}
    groups: dict[int, Group] = {}
    """The groups that have a running member."""
    judging: dict[int, Group] = {}
    """The groups that wait for a judge's rewards."""
    started_groups: int = 0
    active: int = 0
    """Trajectories for training that run, or keep a place as they wait for a task or a judge."""
    stragglers: int = 0
    """Running members of groups that were split."""
    ended: int = 0
    """How many training trajectories have stopped running since the run began."""
    unreleased: dict[int, int] = {}
    """Running and held trajectories, by source."""
    ready: list[tuple[int, int, LiveTrajectory]] = []
    """The released trajectories that wait for an update, as a heap by oldest version and id."""
    unfrozen: dict[int, dict[int, None]] = {}
    """The groups that can become overdue, by their oldest version."""
    changed: dict[int, None] = {}
    """The running groups whose ranks may have changed since the last update began."""
    refills: bool = False
    """Whether a group with no signal is settled at once, and takes no place in a batch."""
    flat_groups: int = 0
    """How many groups have been settled so."""
    flat_in_a_row: int = 0

    def use_estimator(self, estimator: Estimator) -> None:
        """A snapshot does not hold it."""
        vars(self)["_estimate"] = estimator

    def _estimate(self, reward: float, others: list[float]) -> float:
        return rloo(reward, others)

    def admit(self, group: Group, engine: int) -> None:
        group.order, self.started_groups = self.started_groups, self.started_groups + 1
        self.groups[group.id] = group
        self.changed[group.id] = None
        self.unreleased[group.source] = self.unreleased.get(group.source, 0) + len(group.members)
        for number in group.members:
            self.running[number] = LiveTrajectory(number, group.id, engine)
            self.fleet.place(number, engine)
            self.ledger.admit()
            group.running += 1

    def running_in(self, group: Group) -> list[LiveTrajectory]:
        return [self.running[number] for number in group.members if number in self.running]

    def move(self, trajectory: LiveTrajectory, engine: int, reason: str, emit: Emit) -> None:
        self.fleet.remove(trajectory.id, trajectory.engine)
        self.fleet.place(trajectory.id, engine)
        trajectory.engine = engine
        emit(MoveTrajectory(trajectory.id, engine, reason))

    def count_tokens(
        self, trajectory: LiveTrajectory, version: int, total: int, context: int
    ) -> None:
        if total <= trajectory.tokens:
            return
        counts = trajectory.by_version
        counts[version] = counts.get(version, 0) + total - trajectory.tokens
        trajectory.tokens, trajectory.context_tokens = total, context
        group = self.groups[trajectory.group]
        self.changed[group.id] = None
        if group.oldest_version is None or version < group.oldest_version:
            self._date(group, version)

    def discard_tokens(self, trajectory: LiveTrajectory) -> None:
        """Forgets a failed attempt's tokens, so that they do not count toward its group's age."""
        trajectory.tokens = trajectory.context_tokens = 0
        trajectory.by_version.clear()
        self.date_again(self.groups[trajectory.group])

    def finish(self, trajectory: LiveTrajectory, reward: float, emit: Emit) -> None:
        group = self.stop(trajectory)
        trajectory.reward = reward
        group.longest_finished = max(group.longest_finished or 0, trajectory.tokens)
        if group.is_judged:
            group.held.append(trajectory)
            self._freeze_if_complete(group, emit)
        elif group.is_eval:
            self._set_aside(trajectory, group, Outcome.COLLECTED, "it is for evaluation", emit)
        elif group.is_distilled:
            trajectory.is_distilled = True
            self._make_ready(trajectory, group)
            emit(ReleaseTrajectory(trajectory.id, None, None, False, "a teacher will score it"))
            self.date_again(group)
        elif group.frozen is not None:
            self._release([trajectory], group, "it finished after its group was split", emit)
        else:
            group.held.append(trajectory)
            self._freeze_if_complete(group, emit)

    def fail(self, trajectory: LiveTrajectory, reason: str, emit: Emit) -> None:
        self.discard_tokens(trajectory)
        group = self.stop(trajectory)
        self._set_aside(trajectory, group, Outcome.FAILED, reason, emit)
        if group.frozen is None:
            self._freeze_if_complete(group, emit)

    def judged(
        self, group: Group, rewards: Sequence[float | None], failure: str, emit: Emit
    ) -> None:
        """Applies a judge's rewards to a group. A member without a reward fails."""
        del self.judging[group.id]
        self.keep_places(group, -len(group.held))
        members, group.held = group.held, []
        for member, reward in zip(members, rewards, strict=True):
            member.reward = member.reward if reward is None else reward
            if reward is None:
                self._set_aside(member, group, Outcome.FAILED, failure, emit)
            elif group.is_eval:
                self._set_aside(member, group, Outcome.COLLECTED, "it is for evaluation", emit)
            else:
                group.held.append(member)
        if group.held:
            self._freeze(group, "its group has been judged", emit)

    def has_overdue(self, cutoff_version: int) -> bool:
        return min(self.unfrozen, default=cutoff_version + 1) <= cutoff_version

    def overdue(self, cutoff_version: int) -> list[Group]:
        """The unfrozen groups with a token of `cutoff_version` or older."""
        versions = sorted(version for version in self.unfrozen if version <= cutoff_version)
        return [self.groups[number] for version in versions for number in self.unfrozen[version]]

    def split(self, group: Group, emit: Emit, reason: str = "its group is overdue") -> None:
        self.stragglers += group.running
        self.changed[group.id] = None
        self._freeze(group, reason, emit)

    def drop(self, group: Group, emit: Emit) -> None:
        self.unlist(group)
        running = self.running_in(group)
        for trajectory in running:
            self.stop(trajectory)
            emit(CancelTrajectory(trajectory.id, "its group is overdue"))
        for trajectory in group.held + running:
            self._set_aside(trajectory, group, Outcome.DROPPED, "its group is overdue", emit)

    def take(self, count: int, cutoff_version: int = -1) -> list[LiveTrajectory]:
        """The `count` oldest ready trajectories, and any others as old as `cutoff_version`."""
        batch: list[LiveTrajectory] = []
        while self.ready and (len(batch) < count or self.ready[0][0] <= cutoff_version):
            batch.append(heapq.heappop(self.ready)[-1])
        return batch

    def settle(
        self,
        trajectory: LiveTrajectory,
        outcome: Outcome,
        reason: str,
        emit: Emit,
        trained_at: int | None = None,
    ) -> None:
        self.ledger.settle(outcome)
        emit(SettleTrajectory(trajectory.id, outcome, reason, trained_at))

    def _set_aside(
        self, trajectory: LiveTrajectory, group: Group, outcome: Outcome, reason: str, emit: Emit
    ) -> None:
        self.unreleased[group.source] -= 1
        self.settle(trajectory, outcome, reason, emit)

    def stop(self, trajectory: LiveTrajectory) -> Group:
        group = self.groups[trajectory.group]
        del self.running[trajectory.id]
        self.fleet.remove(trajectory.id, trajectory.engine)
        group.running -= 1
        if not group.running:
            del self.groups[group.id]
            self.changed.pop(group.id, None)
        if not group.is_eval:
            self.active -= 1
            self.ended += 1
        if group.frozen is not None:
            self.stragglers -= 1
        return group

    def _freeze_if_complete(self, group: Group, emit: Emit) -> None:
        if group.running:
            return
        if group.is_judged and group.held:
            group.held.sort(key=lambda member: member.id)
            self.judging[group.id] = group
            self.keep_places(group, len(group.held))
            emit(group.to_judge("it is complete"))
        else:
            self._freeze(group, "its group is complete", emit)

    def keep_places(self, group: Group, count: int) -> None:
        """Counts members at the judge as active, so that admission and `sync` wait for it."""
        if not group.is_eval:
            self.active += count
            self.ended -= count

    def _freeze(self, group: Group, reason: str, emit: Emit) -> None:
        self.unlist(group)
        group.frozen = {member.id: member.reward for member in group.held}
        self._release(group.held, group, reason, emit)
        group.held.clear()

    def _release(
        self, members: Sequence[LiveTrajectory], group: Group, reason: str, emit: Emit
    ) -> None:
        frozen = group.frozen or {}
        for each in members:
            others = others_of(each.id, frozen, group.prior)
            each.advantage = self._estimate(each.reward, others)
            emit(
                ReleaseTrajectory(each.id, fmean(others), each.advantage, each.id in frozen, reason)
            )
        if self.refills and members and all(abs(e.advantage) < MIN_ADVANTAGE for e in members):
            self.flat_groups += not group.running
            self.flat_in_a_row += not group.running
            for each in members:
                self._set_aside(each, group, Outcome.NO_SIGNAL, "its group has no signal", emit)
            return
        for each in members:
            self.flat_in_a_row = 0
            self._make_ready(each, group)

    def _make_ready(self, trajectory: LiveTrajectory, group: Group) -> None:
        self.unreleased[group.source] -= 1
        oldest = min(trajectory.by_version, default=0)
        heapq.heappush(self.ready, (oldest, trajectory.id, trajectory))

    def date_again(self, group: Group) -> None:
        members = group.held + self.running_in(group)
        self._date(group, min((each for one in members for each in one.by_version), default=None))

    def _date(self, group: Group, oldest_version: int | None) -> None:
        if group.frozen is None and not (group.is_eval or group.is_judged):
            self.unlist(group)
            group.oldest_version = oldest_version
            if oldest_version is not None:
                self.unfrozen.setdefault(oldest_version, {})[group.id] = None

    def unlist(self, group: Group) -> None:
        if group.oldest_version is not None:
            listed = self.unfrozen[group.oldest_version]
            del listed[group.id]
            if not listed:
                del self.unfrozen[group.oldest_version]
