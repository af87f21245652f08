"""What an update is given, and what becomes of its trajectories."""

from msgspec import Struct

from rollouts.scheduler.advantages import MIN_ADVANTAGE
from rollouts.scheduler.commands import Emit, Member, StartUpdate
from rollouts.scheduler.config import SchedulerSpec
from rollouts.scheduler.ledger import Outcome
from rollouts.scheduler.work import LiveTrajectory, Work

SAME_REWARDS = (
    "siblings earn the same reward{last}, so every advantage is zero. Check the reward, or use "
    "tasks that the model sometimes solves"
)


class PendingBatch(Struct):
    version: int
    trajectories: list[LiveTrajectory]
    reason: str

    def has_signal(self, spec: SchedulerSpec) -> bool:
        return any(
            _has_advantage(each) and self._is_young(each, spec) for each in self.trajectories
        )

    def why_no_signal(self) -> str:
        if any(map(_has_advantage, self.trajectories)):
            return "every trajectory with an advantage was older than schedule.max_staleness"
        return SAME_REWARDS.format(last=f" (last {self.trajectories[-1].reward:g})")

    def update(self, spec: SchedulerSpec) -> StartUpdate:
        cutoff = self.version - spec.schedule.overdue_age
        return StartUpdate(
            version=self.version,
            members=tuple(
                Member(each.id, each.reward, each.advantage, self._in_loss(each, spec))
                for each in self.trajectories
            ),
            oldest_version=spec.schedule.oldest_trainable(self.version),
            sampled_tokens=sum(each.tokens for each in self.trajectories),
            timely_tokens=sum(each.tokens_since(cutoff) for each in self.trajectories),
            reason=self.reason,
        )

    def settle(self, spec: SchedulerSpec, work: Work, emit: Emit, skipped: bool = False) -> None:
        """Gives each trajectory its outcome: after the update, or at once if there is no signal."""
        updated = self.has_signal(spec)
        for each in self.trajectories:
            if skipped and self._in_loss(each, spec):
                outcome, reason = Outcome.NO_SIGNAL, "the gradient of its batch was not finite"
            elif updated and self._in_loss(each, spec):
                outcome, reason = Outcome.TRAINED, "it was in the loss"
            elif self._is_young(each, spec):
                outcome, reason = Outcome.NO_SIGNAL, "its advantage is zero"
            else:
                outcome, reason = Outcome.NO_SIGNAL, "its tokens are too old"
            work.settle(each, outcome, reason, emit, trained_at=self.version)

    def _is_young(self, trajectory: LiveTrajectory, spec: SchedulerSpec) -> bool:
        oldest = spec.schedule.oldest_trainable(self.version)
        return max(trajectory.by_version, default=oldest - 1) >= oldest

    def _in_loss(self, trajectory: LiveTrajectory, spec: SchedulerSpec) -> bool:
        counts = spec.train_zero_advantage or _has_advantage(trajectory)
        return counts and self._is_young(trajectory, spec)


def _has_advantage(trajectory: LiveTrajectory) -> bool:
    return trajectory.is_distilled or abs(trajectory.advantage) >= MIN_ADVANTAGE
