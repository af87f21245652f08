"""The scheduler's state, as a snapshot stores it, and a summary of it for monitoring."""

from enum import StrEnum, auto

from msgspec import Struct, field

from rollouts.scheduler.batches import PendingBatch
from rollouts.scheduler.config import SchedulerSpec
from rollouts.scheduler.intake import Intake
from rollouts.scheduler.policies import Barrier, Policy
from rollouts.scheduler.work import Work


class Phase(StrEnum):
    NEW = auto()
    LOADING = auto()
    SAMPLING = auto()
    TRAINING = auto()
    ENDED = auto()


class Outlook(Struct, frozen=True, kw_only=True, gc=False):
    """What the next update is waiting for. The last three fields count trajectories."""

    phase: Phase
    is_paused: bool
    is_evaluating: bool
    is_collecting: bool
    engines: int
    drawing: int
    judging: int
    awaited: int


class State(Struct):
    spec: SchedulerSpec
    intake: Intake
    work: Work = field(default_factory=Work)
    phase: Phase = Phase.NEW
    version: int = 0
    carried: int = 0
    resumes: int = 0
    evaluated: int = -1
    """The newest version whose evaluation has begun."""
    batch: PendingBatch | None = None
    batches_without_signal: int = 0
    skipped_steps: int = 0
    failures_in_a_row: int = 0
    last_failure: str = ""

    def may_sample(self, policy: Policy, takes_turns: bool) -> bool:
        """Whether an engine samples now. A barrier stops even those that the trainer leaves be."""
        if self.phase is Phase.TRAINING:
            return policy.samples_while_training() or not (takes_turns or type(policy) is Barrier)
        return self.phase in (Phase.SAMPLING, Phase.LOADING)

    def engines_sample(self, policy: Policy) -> bool:
        engines = self.work.fleet.engines.values()
        return self.may_sample(policy, True) or (
            self.may_sample(policy, False) and not all(each.takes_turns for each in engines)
        )

    def evaluation_is_due(self) -> bool:
        spec, version = self.spec, self.version
        is_time = version % spec.eval.every == 0 or version == spec.updates
        return is_time and version > self.evaluated and any(each.eval for each in spec.sources)

    def outlook(self, policy: Policy) -> Outlook:
        intake, work = self.intake, self.work
        size = self.spec.eval.samples if intake.evaluation else self.spec.schedule.group_size
        return Outlook(
            phase=self.phase,
            is_paused=not self.engines_sample(policy),
            is_evaluating=intake.evaluation is not None,
            is_collecting=not intake.sources,
            engines=len(work.fleet.engines),
            drawing=size * len(intake.draws),
            judging=size * len(work.judging),
            awaited=policy.awaited(work),
        )
