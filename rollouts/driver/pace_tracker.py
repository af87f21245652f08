"""Attributes a run's time to the stages of its pipeline, in constant memory.

While something holds up every update, the moment is that stage's. Otherwise it is shared among the
stages by how many trajectories are in each, except that turns which hinder each other move it to
sampling: shorter tool calls would then only crowd the engines. So a stage's share estimates what
part of a speed-up there would show in the run.
"""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from itertools import islice

from rollouts.scheduler.commands import CancelTrajectory, Command, StartTrajectory
from rollouts.scheduler.core import Scheduler
from rollouts.scheduler.events import AttemptEvent, EngineReported, Event
from rollouts.scheduler.state import Outlook, Phase
from rollouts.store.pace import Activity, Pace, Period, Stage, Straggler, merged

MAX_PERIODS = 200
RECENT_UPDATES = 4
COLLECTING_S = 120.0
"""The interval that replaces the time between updates, in a run that does not train."""
STRAGGLERS = 3
MEMORY = 0.9
"""The share of the engines' summed times that is kept after each round of their reports."""


class PaceTracker:
    def __init__(self, scheduler: Scheduler, now_s: float, earlier: Sequence[Period] = ()) -> None:
        self.periods = [*earlier, Period(end_s=now_s)]
        """The run's periods, in order. The last is still growing."""
        self._scheduler = scheduler
        self._doing = dict.fromkeys(scheduler.running(), (Activity.RESET, now_s))
        self._counts = Counter({Activity.RESET: len(self._doing)})
        self._reports: dict[int, EngineReported] = {}
        self._request_s = self._unhindered_s = 0.0
        self._period_began_s = self._phase_began_s = self._version_began_s = now_s
        self._phase, self._version = Phase.NEW, scheduler.version
        self._recent = deque([Period(end_s=now_s)], maxlen=RECENT_UPDATES + 1)

    def advance(self, now_s: float) -> None:
        """Attributes the time since the last call to the current state. Call before a change."""
        then_s, outlook = self.periods[-1].end_s, self._scheduler.outlook()
        if outlook.phase is not self._phase:
            self._phase, self._phase_began_s = outlook.phase, then_s
        has_lasted = outlook.is_collecting and then_s - self._version_began_s > COLLECTING_S
        if self._scheduler.version != self._version or has_lasted:
            self._version, self._version_began_s = self._scheduler.version, then_s
            self._recent.append(Period())
        shares = self._shares(outlook)
        for period in self._growing():
            period.end_s = now_s
            for stage, share in shares.items():
                period.stage_s[stage] = period.stage_s.get(stage, 0.0) + share * (now_s - then_s)

    def note(self, trajectory: int, doing: Activity | None) -> None:
        """Records what a trajectory is doing. None means that it has stopped running."""
        before = self._doing.get(trajectory)
        if before and before[0] is doing:
            return
        if before:
            self._counts[self._doing.pop(trajectory)[0]] -= 1
        if doing:
            self._doing[trajectory] = (doing, self.periods[-1].end_s)
            self._counts[doing] += 1

    def follow(self, event: Event, decided: Sequence[Command]) -> None:
        """Tracks an event and its commands. Call it after the scheduler has handled them."""
        if isinstance(event, EngineReported):
            self._add_report(event)
        elif isinstance(event, AttemptEvent) and event.trajectory not in self._scheduler.running():
            self.note(event.trajectory, None)
        for command in decided:
            if isinstance(command, StartTrajectory | CancelTrajectory):
                is_running = command.trajectory in self._scheduler.running()
                self.note(command.trajectory, Activity.RESET if is_running else None)

    def see_kv(self, shares: Mapping[str, float]) -> None:
        for period in self._growing():
            for tier, share in shares.items():
                period.kv_peaks[tier] = max(period.kv_peaks.get(tier, 0.0), share)

    def end_period(self) -> None:
        """Ends the period if long enough. Periods lengthen with the run, and short ones merge."""
        periods, now_s = self.periods, self.periods[-1].end_s
        if now_s - self._period_began_s > 2 * now_s / MAX_PERIODS:
            if len(periods) >= MAX_PERIODS:
                starts = [0.0, *(each.end_s for each in periods)]
                first = min(range(len(periods) - 1), key=lambda n: starts[n + 2] - starts[n])
                periods[first : first + 2] = [merged(periods[first : first + 2])]
            periods.append(Period(end_s=now_s))
            self._period_began_s = now_s

    def pace(self) -> Pace:
        now_s, outlook = self.periods[-1].end_s, self._scheduler.outlook()
        return Pace(
            whole=merged(self.periods),
            recent=merged(self._recent),
            outlook=outlook,
            phase_s=now_s - self._phase_began_s if outlook.phase is self._phase else 0.0,
            doing={each: self._counts[each] for each in Activity},
            stragglers=tuple(map(self._straggler, islice(self._scheduler.running(), STRAGGLERS))),
        )

    def _growing(self) -> tuple[Period, Period]:
        return self.periods[-1], self._recent[-1]

    def _add_report(self, report: EngineReported) -> None:
        before = self._reports.get(report.engine) or EngineReported(engine=report.engine)
        self._reports[report.engine] = report
        request_s = max(0.0, report.request_s - before.request_s)
        alone_s = max(0, report.sampled_tokens - before.sampled_tokens) * report.fastest_step_s
        kept = MEMORY ** (1 / len(self._reports))
        self._request_s = kept * self._request_s + request_s
        self._unhindered_s = kept * self._unhindered_s + alone_s
        for period in self._growing():
            period.request_s += request_s
            period.queued_s += max(0.0, report.queued_s - before.queued_s)
            period.preemptions += max(0, report.preemptions - before.preemptions)
        self.see_kv({"device": report.kv_used})

    def _shares(self, outlook: Outlook) -> dict[Stage, float]:
        if outlook.phase in (Phase.NEW, Phase.ENDED):
            return {}
        if outlook.phase is Phase.TRAINING and (outlook.is_paused or not outlook.awaited):
            return {Stage.TRAINING: 1.0}
        if not outlook.engines:
            return {Stage.RECOVERY: 1.0}
        if outlook.phase is Phase.LOADING:
            return {Stage.LOADING: 1.0}
        if outlook.is_evaluating and not outlook.is_collecting:
            return {Stage.EVALUATION: 1.0}
        elsewhere = {
            Stage.TASKS: outlook.drawing,
            Stage.ENVIRONMENTS: self._counts[Activity.RESET] + self._counts[Activity.TOOL_CALL],
            Stage.JUDGE: outlook.judging,
        }
        turns = self._counts[Activity.QUEUED] + self._counts[Activity.SAMPLING]
        weights = {Stage.SAMPLING: turns * self._slowdown(turns, outlook.engines), **elsewhere}
        total = sum(weights.values())
        return {stage: weight / total for stage, weight in weights.items() if weight}

    def _slowdown(self, turns: int, engines: int) -> float:
        """How many times slower a turn is than it would be alone, at most turns per engine."""
        measured = self._request_s / self._unhindered_s if self._unhindered_s else 1.0
        return max(1.0, min(measured, turns / engines))

    def _straggler(self, number: int) -> Straggler:
        scheduler = self._scheduler
        trajectory, (doing, since_s) = scheduler.running()[number], self._doing[number]
        return Straggler(
            trajectory=number,
            task=scheduler.group_of(trajectory).task,
            engine=trajectory.engine,
            age=scheduler.version - min(trajectory.by_version, default=scheduler.version),
            sampled_tokens=trajectory.tokens,
            doing=doing,
            doing_s=self.periods[-1].end_s - since_s,
        )
