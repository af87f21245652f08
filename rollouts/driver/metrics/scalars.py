"""The names and values of a run's metrics, which are the same wherever they go."""

from math import isfinite

from msgspec.structs import asdict

from rollouts.store.pace import Activity, Stage
from rollouts.store.records import EvaluationRecord, Status, UpdateRecord

Scalars = dict[str, float]


def run_scalars(status: Status) -> Scalars:
    scalars: Scalars = {
        "run/version": status.version,
        "run/goodput": status.goodput,
        "run/sampled_tokens": status.sampled_tokens,
        "run/masked_tokens": status.masked_tokens,
        "run/carried": status.carried,
        "run/concurrency": status.concurrency,
        **{f"ledger/{name}": count for name, count in asdict(status.ledger).items()},
        **{f"kv/{name}": count for name, count in asdict(status.kv).items()},
    }
    if pace := status.pace:
        shares = pace.recent.shares
        scalars |= {f"time/{stage}": shares.get(stage, 0.0) for stage in Stage}
        scalars["running/in_environments"] = (
            pace.doing[Activity.RESET] + pace.doing[Activity.TOOL_CALL]
        )
        scalars["running/at_engines"] = pace.doing[Activity.QUEUED] + pace.doing[Activity.SAMPLING]
        scalars |= {f"kv/{tier}_peak": share for tier, share in pace.recent.kv_peaks.items()}
        scalars["kv/preemptions"] = pace.whole.preemptions
        scalars["run/oldest_age"] = max((each.age for each in pace.stragglers), default=0)
    return scalars


def update_scalars(update: UpdateRecord) -> Scalars:
    """Returns an update's metrics, except those that are unreported or not finite."""
    metrics, gap = update.metrics, update.metrics.logprob_gap
    gated = (
        None if metrics.gated_tokens is None else metrics.gated_tokens / max(1, metrics.loss_tokens)
    )
    figures = asdict(metrics) | {
        "reward": update.mean_reward,
        "trajectories": len(update.trajectories),
        "mean_length": update.sampled_tokens / len(update.trajectories),
        "timely_share": update.timely_tokens / max(1, update.sampled_tokens),
        "seconds": update.train_s,
        "logprob_gap": gap.mean if gap else None,
        "gated_share": gated,
    }
    return {
        f"update/{name}": float(each)
        for name, each in figures.items()
        if isinstance(each, int | float) and isfinite(each)
    }


def detailed_scalars(update: UpdateRecord) -> Scalars:
    """The metrics whose names depend on the run: by token age, and by source."""
    return {f"gated/age_{e.age:02d}": e.gated / e.tokens for e in update.metrics.by_age} | {
        f"source/{source}/{name}": value
        for source, counts in update.by_source.items()
        for name, value in counts.means().items()
    }


def evaluation_scalars(result: EvaluationRecord) -> Scalars:
    name, source = "evaluation", result.source
    figures = {f"{name}/{source}": result.mean_reward}
    figures[f"{name}_error/{source}"] = result.standard_error
    for each in result.pass_at:
        figures[f"pass_at_{each.k}/{source}"] = each.rate
        figures[f"pass_at_{each.k}_error/{source}"] = each.standard_error
    return {name: each for name, each in figures.items() if each is not None}
