"""What the scheduler is told. The journal stores tags and field names."""

from msgspec import Struct

from rollouts.scheduler.config import SchedulerSpec

REPORTED_QUEUE = 8
"""How many of its waiting trajectories an engine names in a report."""


class _Event(Struct, frozen=True, tag=True):
    pass


class RunStarted(_Event, frozen=True, tag="RunStarted"):
    pass


class RunResumed(_Event, frozen=True, tag="RunResumed"):
    """The run goes on in new processes. Every engine is lost, and so is every answer on its way.

    New engines join after it, and then `RunStarted` comes again.
    """

    number: int
    """Which resume this is, counting from 1."""
    spec: SchedulerSpec
    """The spec to use from now on. Its schedule and sources are those that the run began with."""
    new_rewards: tuple[int, ...] = ()
    """The sources whose reward code has changed."""
    regraded: dict[int, float] = {}
    """The new code's rewards for held trajectories. A group has all of its held ones, or none."""


class TaskDrawn(_Event, frozen=True, tag="TaskDrawn"):
    group: int
    index: int
    task_id: str


class TaskMissed(_Event, frozen=True, tag="TaskMissed"):
    """The source of a draw has no task ready."""

    group: int
    index: int
    others: tuple[int, ...]
    """The sources that can take its place."""


class AttemptEvent(_Event, frozen=True):
    """An event about one attempt. It is ignored unless that is the trajectory's current one."""

    trajectory: int
    attempt: int


class TokensSampled(AttemptEvent, frozen=True, tag="TokensSampled"):
    version: int
    total_tokens: int
    """The tokens sampled in this attempt so far. A total makes a repeated report harmless."""
    context_tokens: int = 0


class TrajectoryFinished(AttemptEvent, frozen=True, tag="TrajectoryFinished"):
    reward: float
    """Ignored if a judge gives the reward."""
    stop_reason: str
    turns: int = 0


class AttemptFailed(AttemptEvent, frozen=True, tag="AttemptFailed"):
    reason: str
    retryable: bool = True
    keeps_turns: bool = False
    """The next attempt repeats the failed call, and samples nothing again."""


class GroupJudged(_Event, frozen=True, tag="GroupJudged"):
    group: int
    rewards: tuple[float | None, ...]
    """In the order of `JudgeGroup.members`, with None for a member that has none. Empty if the
    judge has failed."""
    failure: str = ""


class UpdateFinished(_Event, frozen=True, tag="UpdateFinished"):
    version: int
    """The new version, whose checkpoint is on disk."""
    skipped: bool = False
    """Whether the gradient was not finite, so that the weights are unchanged."""


class EngineJoined(_Event, frozen=True, tag="EngineJoined"):
    engine: int
    """An engine that comes back after it was lost joins under a new number."""
    takes_turns: bool = True
    """Whether a colocated trainer may need its device. If not, it can sample during an update."""


class EngineLost(_Event, frozen=True, tag="EngineLost"):
    engine: int


class WeightsLoaded(_Event, frozen=True, tag="WeightsLoaded"):
    engine: int
    version: int


class EngineReported(_Event, frozen=True, kw_only=True, tag="EngineReported"):
    """An engine's load. Totals run from its start, so a lost or repeated report is harmless."""

    engine: int
    uptime_s: float = 0.0
    paused_s: float = 0.0
    request_s: float = 0.0
    """Summed over turns: the time from a turn's arrival to its last token, less any pause."""
    queued_s: float = 0.0
    """The part of `request_s` spent waiting for room, in the batch or on the device."""
    sampled_tokens: int = 0
    preemptions: int = 0
    fastest_step_s: float = 0.0
    """The time per token when the engine has no other work."""
    kv_used: float = 0.0
    """The share of its KV that running turns hold now."""
    free_tokens: int = 0
    """How many context tokens a new turn could bring now. It is 0 if the batch is full."""
    queued: tuple[int, ...] = ()
    """Some trajectories that wait for room now, those with the longest wait ahead first."""


RunEvent = (
    RunStarted
    | RunResumed
    | TaskDrawn
    | TaskMissed
    | GroupJudged
    | UpdateFinished
    | EngineJoined
    | EngineLost
    | WeightsLoaded
    | EngineReported
)
Event = RunEvent | TokensSampled | TrajectoryFinished | AttemptFailed
