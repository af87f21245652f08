"""Records of where a run's time goes. Times are on the run's clock, which stops with the run."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum, auto

from msgspec import Struct

from rollouts.scheduler.state import Outlook


class Stage(StrEnum):
    """A part of the pipeline to which a run's time is attributed."""

    TASKS = auto()
    ENVIRONMENTS = auto()
    SAMPLING = auto()
    JUDGE = auto()
    EVALUATION = auto()
    TRAINING = auto()
    LOADING = auto()
    RECOVERY = auto()
    """No engine is alive."""


class Activity(StrEnum):
    """What a running trajectory is doing."""

    RESET = auto()
    QUEUED = auto()
    """From asking for a turn until its first token."""
    SAMPLING = auto()
    TOOL_CALL = auto()
    """A tool call, or whatever else follows a turn: an environment's step, an agent, or grading."""


class Span(Struct, gc=False):
    doing: Activity
    start_s: float
    end_s: float | None = None


class Period(Struct, kw_only=True):
    """A stretch of the run."""

    end_s: float = 0.0
    stage_s: dict[Stage, float] = {}
    request_s: float = 0.0
    """The time that turns spent at engines, summed."""
    queued_s: float = 0.0
    """The part of `request_s` in which turns waited for room."""
    preemptions: int = 0
    kv_peaks: dict[str, float] = {}
    """The peak use of each KV tier, as a share. On a device, only running turns count."""

    @property
    def shares(self) -> dict[Stage, float]:
        """Each stage's share of the period's time, the largest first."""
        total = sum(self.stage_s.values())
        ranked = Counter(self.stage_s).most_common()
        return {stage: seconds / total for stage, seconds in ranked if seconds > 0}


def merged(periods: Sequence[Period]) -> Period:
    whole = Period(end_s=periods[-1].end_s if periods else 0.0)
    for each in periods:
        whole.request_s += each.request_s
        whole.queued_s += each.queued_s
        whole.preemptions += each.preemptions
        for stage, seconds in each.stage_s.items():
            whole.stage_s[stage] = whole.stage_s.get(stage, 0.0) + seconds
        for tier, share in each.kv_peaks.items():
            whole.kv_peaks[tier] = max(whole.kv_peaks.get(tier, 0.0), share)
    return whole


class Straggler(Struct, frozen=True, kw_only=True):
    trajectory: int
    task: str
    """The task's id, or its topic if it is synthesized."""
    engine: int
    age: int
    """The staleness of the trajectory's oldest token, in versions."""
    sampled_tokens: int
    doing: Activity
    doing_s: float


class Pace(Struct, frozen=True, kw_only=True):
    whole: Period
    recent: Period
    """The last few updates, or minutes where a run makes none."""
    outlook: Outlook
    phase_s: float
    """How long the outlook's phase has lasted."""
    doing: dict[Activity, int]
    stragglers: tuple[Straggler, ...]
    """The running trajectories that were admitted first."""
