"""Formats a run's figures as lines for the terminal."""

from collections.abc import Sequence

from rollouts.inference.protocol import EngineFacts
from rollouts.scheduler.ledger import Ledger, Outcome
from rollouts.store.breakdown import Breakdown
from rollouts.store.records import EvaluationRecord, UpdateRecord
from rollouts.types.examples import StepMetrics
from rollouts.types.kv_counters import KvCounters
from rollouts.types.memory_plan import MemoryPlan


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


def memory_lines(engine: EngineFacts, host_bytes: int, trainer: MemoryPlan | None) -> list[str]:
    lines = []
    if plan := engine.plan:
        lines.append(
            f"an engine samples up to {plan.max_batch:,} sequences (engine.max_batch), with "
            f"{plan.kv_bytes / 1e9:.3g} GB of KV for {engine.capacity_tokens:,} tokens "
            f"(kv.device_bytes), and {host_bytes / 1e9:.3g} GB on the host (kv.host_bytes)"
        )
    if trainer:
        lines.append(
            f"the trainer takes micro-batches of {trainer.micro_batch_tokens:,} tokens "
            f"(train.micro_batch_tokens), and has room for the activations of "
            f"{trainer.activation_tokens:,}"
            + "; it waits in host memory between updates"
            * trainer.trainer_leaves
        )
    return lines


def evaluation_line(result: EvaluationRecord, source: str) -> str:
    reward = "no reward" if result.mean_reward is None else f"reward {result.mean_reward:.3f}"
    count = result.finished + result.failed
    return (
        f"version {result.version} on {source}: {reward} over {count:,} trajectories"
        + f", of which {result.failed:,} failed" * bool(result.failed)
        + (f"; standard error {result.standard_error:.3f}" if result.standard_error else "")
        + "".join(
            f", pass@{each.k} {each.rate:.3f} ± {each.standard_error:.3f}"
            for each in result.pass_at
            if each.standard_error is not None and each.k in (1, result.pass_at[-1].k)
        )
    )


def trainer_line(metrics: StepMetrics) -> str:
    figures = {
        "entropy": metrics.entropy,
        "KL from the sampler": metrics.sampler_kl,
        "from version 0": metrics.reference_kl,
        "gradient norm": metrics.grad_norm,
        "learning rate": metrics.learning_rate,
        "busiest expert over the mean": metrics.expert_load,
        "share of idle experts": metrics.idle_experts,
        "of tokens with replayed routing": metrics.replayed_share,
        "of choices that it changed": metrics.rerouted_share,
    }
    return ", ".join(f"{name} {each:.3g}" for name, each in figures.items() if each is not None)


def breakdown_line(counts: Breakdown) -> str:
    means = counts.means()
    shown = {"reward": "reward {:.3f}", "length": "{:,.0f} tokens", "turns": "{:.1f} turns"}
    shown["no_signal"] = "{:.0%} of groups with no signal"
    parts = [f"{counts.finished:,} finished"]
    parts += [text.format(means[name]) for name, text in shown.items() if name in means]
    parts += [f"{means[f'stop/{name}']:.0%} {name}" for name in counts.stop_reasons]
    parts += [f"{name} {means[f'part/{name}']:.3g}" for name in counts.parts]
    return ", ".join(parts)


def update_line(update: UpdateRecord, updates: int) -> str:
    metrics = update.metrics
    line = (
        f"update {update.version}/{updates}: reward {update.mean_reward:.3f} over "
        f"{len(update.trajectories)} trajectories, {metrics.loss_tokens:,} tokens in the "
        f"loss, {update.train_s:.1f} s"
    )
    if metrics.skipped:
        return f"{line}; the gradient is not finite, so the step was skipped"
    if metrics.teacher_kl is not None:
        line += f", KL from the teachers {metrics.teacher_kl:.3f}"
    if metrics.skipped_minibatches:
        line += f", {metrics.skipped_minibatches} minibatches skipped as not finite"
    gap = metrics.logprob_gap
    return line + (f", log-probability gap {gap.mean:.0e}" if gap else "")


def cold_start_line(history: Sequence[StepMetrics], batch_size: int) -> str:
    taken = [each for each in history if not each.skipped]
    skipped = len(history) - len(taken)
    return (
        f"cold start: {len(history):,} steps on {len(history) * batch_size:,} examples, "
        f"loss {taken[0].loss:.2f} to {taken[-1].loss:.2f}"
        + f"; {skipped:,} were skipped, as their gradient was not finite"
        * bool(skipped)
    )
