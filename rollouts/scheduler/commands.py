"""What the scheduler decides, each with its reason. The journal stores tags and field names."""

from collections.abc import Callable

from msgspec import Struct

from rollouts.scheduler.ledger import Outcome

Rank = tuple[int | float, ...]
"""An engine samples lower ranks first."""


class _Command(Struct, frozen=True, tag=True):
    pass


class DrawTask(_Command, frozen=True, tag="DrawTask"):
    """Fetch task number `index` of a source. Answered by `TaskDrawn` or `TaskMissed`.

    A second draw for the same group takes the place of the first.
    """

    group: int
    source: int
    index: int
    reason: str


class StartTrajectory(_Command, frozen=True, tag="StartTrajectory"):
    trajectory: int
    group: int
    attempt: int
    engine: int
    rank: Rank
    reason: str
    keeps_turns: bool = False
    """Whether the new attempt continues from the turns that the failed attempt stored."""


class RankTrajectory(_Command, frozen=True, tag="RankTrajectory"):
    trajectory: int
    rank: Rank
    reason: str


class MoveTrajectory(_Command, frozen=True, tag="MoveTrajectory"):
    """The same attempt goes on at another engine, from the token that it has reached."""

    trajectory: int
    engine: int
    reason: str


class CancelTrajectory(_Command, frozen=True, tag="CancelTrajectory"):
    trajectory: int
    reason: str


class JudgeGroup(_Command, frozen=True, tag="JudgeGroup"):
    """Compare these finished trajectories. Answered by `GroupJudged`."""

    group: int
    members: tuple[int, ...]
    reason: str


class ReleaseTrajectory(_Command, frozen=True, tag="ReleaseTrajectory"):
    """The trajectory is ready, and its advantage is final. A distilled one has none."""

    trajectory: int
    baseline: float | None
    advantage: float | None
    in_baseline: bool
    reason: str


class SettleTrajectory(_Command, frozen=True, tag="SettleTrajectory"):
    """The one outcome of a trajectory, and the last command that names it."""

    trajectory: int
    outcome: Outcome
    reason: str
    trained_at: int | None = None


class PauseEngines(_Command, frozen=True, tag="PauseEngines"):
    """Stop sampling until `LoadWeights`. It must take effect before the command after it."""

    free_memory: bool
    reason: str
    only_shared: bool = False
    """Whether it spares the engines that do not take turns with the trainer."""


class Member(Struct, frozen=True):
    trajectory: int
    reward: float
    advantage: float
    in_loss: bool


class StartUpdate(_Command, frozen=True, kw_only=True, tag="StartUpdate"):
    """Train from `version`. Answered by `UpdateFinished`."""

    version: int
    members: tuple[Member, ...]
    oldest_version: int
    """Tokens of earlier versions stay out of the loss."""
    sampled_tokens: int
    """The sampled tokens of all members, in the loss or not. The loss is divided by this."""
    timely_tokens: int
    """How many of `sampled_tokens` are at most `release_age` versions old."""
    reason: str


class LoadWeights(_Command, frozen=True, tag="LoadWeights"):
    """Load a version and go on sampling. Answered by `WeightsLoaded`."""

    engine: int
    version: int
    reason: str


class RecordLimit(_Command, frozen=True, tag="RecordLimit"):
    """Admission has changed how many trajectories it keeps running."""

    limit: int
    reason: str


class RecordEvaluation(_Command, frozen=True, kw_only=True, tag="RecordEvaluation"):
    version: int
    source: int
    mean_reward: float | None
    finished: int
    failed: int
    reason: str


class EndRun(_Command, frozen=True, tag="EndRun"):
    complete: bool
    reason: str


Command = (
    DrawTask
    | StartTrajectory
    | RankTrajectory
    | MoveTrajectory
    | CancelTrajectory
    | JudgeGroup
    | ReleaseTrajectory
    | SettleTrajectory
    | PauseEngines
    | StartUpdate
    | LoadWeights
    | RecordLimit
    | RecordEvaluation
    | EndRun
)
Emit = Callable[[Command], None]
