"""What ought to become of each trajectory, worked out from events without the scheduler's help."""

from dataclasses import dataclass, field
from statistics import fmean

from rollouts.scheduler.commands import Rank
from rollouts.scheduler.ledger import Outcome


def require(holds: object, promise: str) -> None:
    """Raises `AssertionError` unless `holds`. A plain `assert` would be removed by `python -O`."""
    if not holds:
        raise AssertionError(f"broken promise: {promise}")


@dataclass(eq=False)
class ExpectedGroup:
    source: int
    is_eval: bool
    prior: float
    is_distilled: bool = False
    is_judged: bool = False
    follows_mean: bool = False
    members: list["ExpectedTrajectory"] = field(default_factory=list)
    frozen: dict[int, float] | None = None

    def freeze(self) -> None:
        if self.frozen is None:
            self.frozen = {each.id: each.reward for each in self.members if each.reward is not None}

    def held(self) -> list["ExpectedTrajectory"]:
        """The members that have a reward, and wait for their siblings."""
        waiting = (each for each in self.members if not (each.has_left_group or each.due))
        return [each for each in waiting if each.reward is not None]

    def is_overdue(self, cutoff_version: int) -> bool:
        waiting = [each for each in self.members if each.versions and not each.has_left_group]
        is_old = any(each.versions[0] <= cutoff_version for each in waiting)
        is_unfinished = any(member.running for member in self.members)
        is_held = self.is_eval or self.is_judged
        return is_old and is_unfinished and self.frozen is None and not is_held

    def to_judge(self) -> list["ExpectedTrajectory"]:
        is_complete = not any(member.running for member in self.members)
        return [each for each in self.members if each.awaits_judge and is_complete]


@dataclass(eq=False)
class ExpectedTrajectory:
    id: int
    group: ExpectedGroup
    engine: int = 0
    rank: Rank = ()
    attempt: int = 0
    running: bool = False
    carried: bool = False
    awaits_judge: bool = False
    versions: list[int] = field(default_factory=list)
    """The version that sampled each token."""
    reward: float | None = None
    advantage: float | None = None
    """Set when the trajectory is released. A distilled trajectory's is 0."""
    old_advantage: float | None = None
    """The advantage under the old reward, if a change of the reward's code forced its release."""
    batched: bool = False
    due: Outcome | None = None
    """The outcome that it must get."""

    @property
    def has_left_group(self) -> bool:
        """Whether it is released. A distilled trajectory counts as soon as it has finished."""
        return self.advantage is not None or (self.group.is_distilled and self.reward is not None)

    def true_advantage(self) -> float:
        if self.old_advantage is not None:
            return self.old_advantage
        assert self.reward is not None and self.group.frozen is not None
        others = [reward for other, reward in self.group.frozen.items() if other != self.id]
        return self.reward - (fmean(others) if others else self.group.prior)

    def tokens_since(self, oldest_version: int) -> int:
        return sum(version >= oldest_version for version in self.versions)
