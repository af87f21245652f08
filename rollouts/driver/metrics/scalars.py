"""The names and values of a run's metrics, which are the same wherever they go."""

from math import isfinite

from msgspec.structs import asdict

from rollouts.store.pace import Activity, Stage
from rollouts.store.records import Status, UpdateRecord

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
    gap = update.metrics.logprob_gap
    figures = asdict(update.metrics) | {
        "reward": update.mean_reward,
        "trajectories": len(update.trajectories),
        "mean_length": update.sampled_tokens / len(update.trajectories),
        "timely_share": update.timely_tokens / max(1, update.sampled_tokens),
        "seconds": update.train_s,
        "logprob_gap": gap.mean if gap else None,
    }
    return {
        f"update/{name}": float(e) for name, e in figures.items() if e is not None and isfinite(e)
    }
