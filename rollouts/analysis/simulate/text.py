"""A simulation's result, for a person."""

from rollouts.analysis.wording import ledger_line
from rollouts.base.terminal import duration
from rollouts.simulator.score import SimulationResult


def result_lines(result: SimulationResult) -> dict[str, str]:
    run = f"{result.policy}, {result.updates:,} updates in {duration(result.elapsed_s)}"
    lines = {
        "Simulated": run,
        "Goodput": f"{result.goodput:,.0f} tokens/s at most {result.release_age} versions old",
        "Trained": (
            f"{result.trained_tokens_per_s:,.0f} tokens/s of any age (the oldest "
            f"{result.max_trained_age}), in batches of {result.mean_batch:,.1f}"
        ),
        "Ledger": ledger_line(result.ledger),
        "Length bias": f"{result.length_bias:.3f} of the workload's mean length",
        "Carried": f"{result.mean_running:,.0f} trajectories at the average update",
        "Engines": f"{result.preemptions:,} preemptions, {result.moves:,} moves between them",
    }
    if result.tuning:
        lines["Best setting"] = ", ".join(f"{key} {n:,}" for key, n in result.tuning.items())
    return lines
