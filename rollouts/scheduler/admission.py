"""How many trajectories to keep running, found by feedback so that nobody has to set it.

Goodput is throughput times the share of tokens that arrive in time. Running 1% more raises the
first by `gain` per cent and lowers the second by `loss` per cent. Both can be estimated from the
run as it is, without trying another limit, and at each update the limit moves toward the point
where they cancel.
"""

from math import exp

from msgspec import Struct, field

from rollouts.scheduler.batches import PendingBatch
from rollouts.scheduler.commands import Emit, RecordLimit
from rollouts.scheduler.config import ScheduleConfig
from rollouts.scheduler.events import EngineReported
from rollouts.scheduler.fleet import EngineState
from rollouts.scheduler.work import Work

STEP = 0.3
"""The step size per update. Staleness shows `release_age` updates late, so more would swing."""
MEMORY = 0.7
"""The share of the evidence that is kept at each update."""
FIRST_BATCHES = 2


def most_running(config: ScheduleConfig) -> int:
    """The concurrency above which the average trajectory would take twice `release_age`."""
    return 2 * (config.overdue_age + 1) * config.batch_size


class Evidence(Struct):
    """Sums over engine reports and batches, which decay at each update."""

    uptime_s: float = 0.0
    sampling_s: float = 0.0
    """The unpaused part of `uptime_s`. More concurrency cannot shorten the rest."""
    running_s: float = 0.0
    """Trajectory-seconds during `sampling_s`, on an engine or in a tool call."""
    request_s: float = 0.0
    queued_s: float = 0.0
    unhindered_s: float = 0.0
    """What `request_s` would be if each turn had an engine to itself."""
    timely_tokens: float = 0.0
    marginal_tokens: float = 0.0
    """100 times the late tokens that would be timely if all ages were 1% lower."""

    def fade(self) -> None:
        for name in self.__struct_fields__:
            setattr(self, name, MEMORY * getattr(self, name))

    def gain_and_loss(self) -> tuple[float, float]:
        """Models engines as a shared server in a closed loop: contention lowers the gain.

        More work ages tokens in two ways: updates come sooner, and steps are slower. A queue ages
        none, because the oldest work passes it, but it gains nothing either.
        """
        late = min(1.0, self.marginal_tokens / max(1.0, self.timely_tokens))
        sampling = self.sampling_s / self.uptime_s if self.uptime_s else 1.0
        hindered_s = self.request_s - self.unhindered_s
        if not (self.running_s and self.unhindered_s and hindered_s > 0):
            return sampling, late
        on_engines = min(1.0, self.request_s / self.running_s)
        sooner = sampling / (1 + on_engines * hindered_s / self.unhindered_s)
        slower = (1 - sooner) * max(0.0, 1 - self.queued_s / hindered_s)
        queued = on_engines * min(1.0, self.queued_s / self.request_s)
        return sooner * (1 - queued), late * (sooner + slower)


class Admission(Struct):
    limit: float
    fixed: bool = False
    evidence: Evidence = field(default_factory=Evidence)

    @staticmethod
    def of(config: ScheduleConfig) -> "Admission":
        return Admission(FIRST_BATCHES * config.batch_size)

    def places(self, work: Work, config: ScheduleConfig) -> int:
        """Returns how many trajectories may start.

        Work that waits for the trainer holds a place, so a stalled trainer stops admission.
        Stragglers hold at most half of the places, so they cannot shut fresh work out.
        """
        limit = round(self.limit)
        excused = 0 if self.fixed else max(0, work.stragglers - limit // 2)
        backlog = max(0, len(work.ready) - config.batch_size)
        ceiling = max(limit, most_running(config))
        return max(0, min(limit + excused, ceiling) - work.active - backlog)

    def observe(self, engine: EngineState, report: EngineReported) -> None:
        evidence, before = self.evidence, engine.report
        uptime_s = report.uptime_s - before.uptime_s
        sampling_s = max(0.0, uptime_s - max(0.0, report.paused_s - before.paused_s))
        evidence.uptime_s += uptime_s
        evidence.sampling_s += sampling_s
        evidence.running_s += sampling_s * len(engine.trajectories)
        evidence.request_s += max(0.0, report.request_s - before.request_s)
        evidence.queued_s += max(0.0, report.queued_s - before.queued_s)
        tokens = max(0, report.sampled_tokens - before.sampled_tokens)
        evidence.unhindered_s += tokens * report.fastest_step_s

    def count_dropped(self, tokens: int) -> None:
        self.evidence.marginal_tokens += tokens

    def adjust(self, batch: PendingBatch, backlog: int, config: ScheduleConfig, emit: Emit) -> None:
        """Moves the limit. `backlog` is how many trajectories were ready beyond one batch."""
        if self.fixed:
            return
        evidence, age = self.evidence, config.overdue_age
        for trajectory in batch.trajectories:
            evidence.timely_tokens += trajectory.tokens_since(batch.version - age)
            just_late = trajectory.by_version.get(batch.version - age - 1, 0)
            evidence.marginal_tokens += (age + 0.5) * just_late
        (gain, loss), before = evidence.gain_and_loss(), round(self.limit)
        gain *= 1 - min(2.0, backlog / config.batch_size)  # the trainer is the limit
        fewest = max(config.group_size, config.batch_size // 4)
        self.limit = min(most_running(config), max(fewest, self.limit * exp(STEP * (gain - loss))))
        evidence.fade()
        if round(self.limit) != before:
            reason = f"1% more would add {gain:.2f}% to throughput, and make {loss:.2f}% of it late"
            emit(RecordLimit(round(self.limit), reason))
