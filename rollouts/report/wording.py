"""Figures and outside text, as they appear in a terminal."""

from rollouts.kv.counters import KvCounters
from rollouts.scheduler.commands import RecordEvaluation
from rollouts.scheduler.ledger import Ledger, Outcome
from rollouts.store.records import EvaluationRecord, UpdateRecord


def printable(text: str) -> str:
    """Control characters spelled out, so that a model or a tool cannot drive a terminal."""
    return "".join(
        each if each.isprintable() or each == "\n" else each.encode("unicode_escape").decode()
        for each in text
    )


def duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{whole:02d}" if hours else f"{minutes}:{whole:02d}"


def ledger_line(ledger: Ledger) -> str:
    parts = " + ".join(f"{getattr(ledger, outcome):,} {outcome}" for outcome in Outcome)
    return f"{ledger.admitted:,} admitted = {parts}"


def kv_line(kv: KvCounters) -> str:
    return (
        f"{kv.hit_tokens:,} tokens hit, {kv.recomputed_tokens:,} recomputed; "
        f"{kv.written_back_bytes / 1e6:,.1f} MB written back, "
        f"{kv.restored_bytes / 1e6:,.1f} MB restored"
        + f" ({kv.prefetched_bytes / max(1, kv.restored_bytes):.0%} prefetched)"
        * bool(kv.restored_bytes)
    )


def evaluation_line(result: RecordEvaluation | EvaluationRecord, source: str) -> str:
    reward = "no reward" if result.mean_reward is None else f"reward {result.mean_reward:.3f}"
    return (
        f"version {result.version} on {source}: {reward} over {result.finished:,} trajectories"
        + f", and {result.failed:,} failed" * bool(result.failed)
    )


def update_line(update: UpdateRecord, updates: int) -> str:
    gap = update.metrics.logprob_gap
    return (
        f"update {update.version}/{updates}: reward {update.mean_reward:.3f} over "
        f"{len(update.trajectories)} trajectories, {update.metrics.loss_tokens:,} tokens in the "
        f"loss, {update.train_s:.1f} s" + (f", log-probability gap {gap.mean:.0e}" if gap else "")
    )
