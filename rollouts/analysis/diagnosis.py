"""Why a run is slow, and why it waits, in a sentence each."""

from rollouts.base.terminal import duration, quoted
from rollouts.scheduler.state import Outlook, Phase
from rollouts.store.pace import Activity, Pace, Period, Stage, Straggler

QUEUED_SHARE = 0.2
"""Queueing is mentioned once turns spend more than this share of their time queued."""
FULL_SHARE = 0.95
ADVICE_AFTER_S = 30.0

_LIMITS = {
    Stage.TASKS: "Writing tasks limits the run",
    Stage.ENVIRONMENTS: "Environments and tools limit the run",
    Stage.SAMPLING: "Sampling limits the run",
    Stage.JUDGE: "The judge limits the run",
    Stage.EVALUATION: "Evaluation limits the run",
    Stage.TRAINING: "Training limits the run",
    Stage.LOADING: "Loading weights limits the run",
    Stage.RECOVERY: "Waiting for a lost engine limits the run",
}
_SETTINGS = {
    Stage.TASKS: "`rollover synth` can write them beforehand",
    Stage.JUDGE: "See judge.connections",
    Stage.EVALUATION: "See eval.every and tasks.count",
    Stage.LOADING: "A larger schedule.groups_per_update loads less often",
}
_TIERS = {"device": "device", "host": "host memory", "disk": "disk"}


def diagnose(pace: Pace, is_running: bool) -> dict[str, str]:
    """Describes the last few updates of a running run, or the whole of one that has stopped."""
    period = pace.recent if is_running else pace.whole
    stragglers = [
        _straggler(each, pace.outlook if is_running else None) for each in pace.stragglers
    ]
    lines = {
        "Limit": _limit(period),
        "Waiting": _waiting(pace) if is_running else "",
        "Oldest": "\n".join(stragglers),
        "KV pressure": _pressure(period),
    }
    return {name: text for name, text in lines.items() if text}


def _limit(period: Period) -> str:
    if not (shares := period.shares):
        return ""
    (first, most), *others = shares.items()
    rest = ", ".join(f"{stage} {share:.0%}" for stage, share in others if share >= 0.005)
    line = f"{_LIMITS[first]}, with {most:.0%} of the time" + f" ({rest})" * bool(rest) + "."
    if sum(period.stage_s.values()) < ADVICE_AFTER_S:
        return line
    if first is Stage.SAMPLING and period.queued_s > QUEUED_SHARE * period.request_s:
        share = period.queued_s / period.request_s
        return f"{line} A turn spends {share:.0%} of its time waiting for room: see engine.count."
    return f"{line} {_SETTINGS[first]}." if first in _SETTINGS else line


def _waiting(pace: Pace) -> str:
    outlook, since = pace.outlook, duration(pace.phase_s)
    if outlook.phase is Phase.ENDED:
        return "for nothing: it is ending"
    if outlook.phase is Phase.TRAINING:
        engines = "are paused" if outlook.is_paused else "sample on"
        return f"for the trainer, which has worked for {since}; the engines {engines}"
    if not outlook.engines:
        return "for an engine, as all are lost"
    if outlook.phase is not Phase.SAMPLING:
        return f"for the engines to load the weights, which has taken {since}"
    if outlook.is_evaluating:
        cause = "for every task to be played" if outlook.is_collecting else "for an evaluation"
    elif outlook.awaited:
        cause = f"for at least {outlook.awaited:,} more to finish before the next update"
    else:
        cause = 'for an overdue group, as schedule.overdue is "wait"'
    counts = {
        "in a tool call": pace.doing[Activity.TOOL_CALL],
        "at an engine": pace.doing[Activity.QUEUED] + pace.doing[Activity.SAMPLING],
        "being set up": pace.doing[Activity.RESET],
        "without a task yet": outlook.drawing,
        "with the judge": outlook.judging,
    }
    return f"{cause}: " + ", ".join(f"{count:,} {text}" for text, count in counts.items() if count)


def _straggler(each: Straggler, outlook: Outlook | None) -> str:
    """Describes one straggler. `outlook` is None if the run has stopped."""
    since = duration(each.doing_s)
    if each.doing is Activity.TOOL_CALL:
        doing = f"in a tool call for {since}"
    elif each.doing is Activity.RESET:
        doing = f"being set up for {since}"
    elif outlook and not outlook.engines:
        doing = "waiting for an engine"
    elif outlook and outlook.is_paused:
        doing = "paused for the update"
    elif each.doing is Activity.QUEUED:
        doing = f"waiting for tokens from engine {each.engine} for {since}"
    else:
        doing = f"in the middle of a turn at engine {each.engine} for {since}"
    figures = f"tokens {each.sampled_tokens:,}, age {each.age}"
    return (
        f"t{each.trajectory} on {quoted(each.task)}: {'' if outlook else 'was '}{doing}; {figures}"
    )


def _pressure(period: Period) -> str:
    peaks = period.kv_peaks
    if not peaks:
        return ""
    levels = ", ".join(
        f"{name} {peaks[tier]:.0%}" for tier, name in _TIERS.items() if tier in peaks
    )
    last = next((tier for tier in ("disk", "host") if tier in peaks), None)
    if peaks.get("device", 0.0) >= FULL_SHARE:
        verdict = (
            f"high: running turns fill an engine's KV, with {period.preemptions:,} preemptions"
        )
    elif last and peaks[last] >= FULL_SHARE:
        verdict = f"high: the pool is full, so idle KV is lost; see kv.{last}_bytes"
    elif period.preemptions:
        verdict = f"moderate: {period.preemptions:,} turns had to make room for others"
    else:
        verdict = "low"
    return f"{verdict} (at the fullest: {levels})"
