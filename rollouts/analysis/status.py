"""A run's state, for a person or for a program, during the run or after it."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import msgspec

from rollouts.analysis.diagnosis import diagnose
from rollouts.analysis.learning import learning_problems
from rollouts.analysis.wording import (
    breakdown_line,
    evaluation_line,
    kv_line,
    ledger_line,
    trainer_line,
)
from rollouts.base.terminal import duration, json_text, labelled
from rollouts.store.breakdown import Breakdown, added_up
from rollouts.store.claims import has_driver
from rollouts.store.keeping import best_version
from rollouts.store.reader import read_run
from rollouts.store.records import RunState, Status, Timings, UpdateRecord, WriterStatus
from rollouts.store.run_dir import RunDir
from rollouts.types.examples import AgeCounts, LogprobGap


def status_json(run_dir: RunDir) -> str:
    status, updates, timings = read_status(run_dir)
    history = [
        msgspec.to_builtins(update) | {"trajectories": len(update.trajectories)}
        for update in updates
    ]
    why = {name.lower().replace(" ", "_"): text for name, text in _why(status).items()}
    more: dict[str, object] = {"history": history, "engines": timings.engines, "why": why}
    more["by_source"] = {name: each.means() for name, each in by_source(status, updates).items()}
    more["best_version"] = best_version(status.evaluations)
    return json_text(msgspec.to_builtins(status) | more | {"learning": learning_problems(status)})


def status_text(run_dir: RunDir) -> str:
    status, updates, _ = read_status(run_dir)
    lines = summary(status, updates)
    if checkpoint := run_dir.newest_checkpoint(status.version):
        lines["Checkpoint"] = str(checkpoint)
    if run_dir.trajectories.exists():
        lines["Trajectories"] = str(run_dir.trajectories / "*.parquet")
    return labelled(lines | {"Journal": str(run_dir.journal)})


def summary(status: Status, updates: Sequence[UpdateRecord]) -> dict[str, str]:
    state = f"{status.state} at version {status.version}"
    state += f" of {status.updates}" * bool(status.updates)
    state += f", after {duration(status.elapsed_s)}"
    if status.state is RunState.KILLED:
        state += ": `rollover resume` goes on with it"
    elif status.state is RunState.FAILED:
        state += f": {status.reason}"
    lines = {"Run": state, "Reward": _reward(updates), **figures(status)}
    if status.mean_reward is not None:
        lines["Reward"] += f"; {status.mean_reward:.3f} over all that finished"
    if not status.updates:
        for name in ("Reward", "Goodput", "Carried"):
            del lines[name]
    if status.ledger.pending and status.state is not RunState.RUNNING:
        more = " --set updates=MORE" * (status.state is RunState.FINISHED)
        lines["Ledger"] += (
            f"\nThe pending ones are stored: `rollover resume DIR{more}` takes them up."
        )
    if skipped := sum(each.metrics.skipped for each in updates):
        lines["Skipped"] = f"{skipped:,} steps, whose gradient was not finite"
    if gaps := [each.metrics.logprob_gap for each in updates if each.metrics.logprob_gap]:
        lines["Gap"] = _gap(gaps)
    if updates and updates[-1].metrics.entropy is not None:
        lines["Last update"] = trainer_line(updates[-1].metrics)
    if ages := gated_by_age(updates):
        shares = ", ".join(f"{each.gated / each.tokens:.1%} at {each.age}" for each in ages)
        lines["Gated"] = f"of the tokens in the loss, by age: {shares}"
    if sources := by_source(status, updates).items():
        lines["Sources"] = "\n".join(f"{name}: {breakdown_line(each)}" for name, each in sources)
    if len({each.version for each in status.evaluations}) > 1:
        lines["Evaluation"] += f"; the best was version {best_version(status.evaluations)}"
    return lines


def by_source(status: Status, updates: Sequence[UpdateRecord]) -> dict[str, Breakdown]:
    return added_up([*(each.by_source for each in updates), status.signs.since_update])


def gated_by_age(updates: Sequence[UpdateRecord]) -> list[AgeCounts]:
    tokens, gated = Counter[int](), Counter[int]()
    for each in (counts for update in updates for counts in update.metrics.by_age):
        tokens[each.age] += each.tokens
        gated[each.age] += each.gated
    return [AgeCounts(age, tokens[age], gated[age]) for age in sorted(tokens)]


def figures(status: Status) -> dict[str, str]:
    lines = {
        **_why(status),
        "Ledger": ledger_line(status.ledger),
        "Sampled": f"{status.sampled_tokens:,} tokens",
        "Goodput": f"{status.goodput:,.1f} tokens/s, running up to {status.concurrency:,} at once",
        "Carried": f"{status.carried:,} trajectories crossed an update unfinished",
        "KV": kv_line(status.kv),
    }
    if status.stop_reasons:
        endings = ", ".join(f"{count:,} {name}" for name, count in status.stop_reasons.items())
        lines["Endings"] = f"{endings}; {status.cut_turns:,} of {status.signs.turns:,} turns cut"
        lines["Endings"] += f", {status.tool_errors:,} tool errors" * bool(status.tool_errors)
    if parts := {name: each.parts for name, each in status.signs.sources.items() if each.parts}:
        lines["Reward parts"] = "\n".join(
            f"{source}: "
            + ", ".join(f"{name} {total / count:.3g}" for name, (count, total) in own.items())
            for source, own in parts.items()
        )
    if problems := learning_problems(status):
        lines["Learning"] = "\n".join(problems)
    if latest := {each.source: each for each in status.evaluations}:
        lines["Evaluation"] = "; ".join(evaluation_line(e, name) for name, e in latest.items())
    if status.writers:
        lines["Writers"] = "\n".join(f"{name}: {_writer(e)}" for name, e in status.writers.items())
    if status.masked_tokens:
        lines["Sampled"] += f", of which {status.masked_tokens:,} were too old for the loss"
    if status.unlike_groups:
        lines["Warning"] = (
            f"siblings got different prompts in {status.unlike_groups:,} groups. If reset seeds a "
            "global generator, use random.Random(seed), or set isolate = true in [[tasks]]."
        )
    if status.resumes or status.replaced:
        deaths = [f"{kind} replaced {count:,}x" for kind, count in status.replaced.items()]
        lines["Recoveries"] = ", ".join([f"resumed {status.resumes:,}x"][: status.resumes] + deaths)
    if status.last_failure:
        lines["Last failure"] = status.last_failure
    return lines


def read_status(run_dir: RunDir) -> tuple[Status, list[UpdateRecord], Timings]:
    # Checked before reading: a driver that exits cleanly has stored its final state by then.
    alive = has_driver(run_dir)
    with read_run(run_dir, verify=() if alive else ("meta", "updates")) as view:
        status, updates = view.status(), view.updates()
        timings = view.meta("timings", Timings)
    if status.state is RunState.RUNNING and not alive:
        status.state = RunState.KILLED
    return status, updates, timings


def _why(status: Status) -> dict[str, str]:
    is_running = status.state is RunState.RUNNING
    if is_running and status.setting_up:
        return {"Waiting": f"for the set-up: {status.setting_up}"}
    return diagnose(status.pace, is_running) if status.pace else {}


def _writer(writer: WriterStatus) -> str:
    line = f"{writer.kept:,} of {writer.drafts:,} drafts kept, for {writer.tokens:,} tokens"
    if writer.missed:
        line += (
            f"; none was ready for {writer.missed:,} draws, which took other tasks if they could"
        )
        line += "" if writer.problem else ": the model is slower than the run"
    return line + f"; {writer.problem}" * bool(writer.problem)


def _gap(gaps: Sequence[LogprobGap]) -> str:
    mean = fmean([each.mean for each in gaps], [each.tokens for each in gaps])
    return (
        f"the sampler's log-probabilities are {mean:.1e} from the trainer's on average, "
        f"and {max(each.largest for each in gaps):.1e} at most"
    )


def _reward(updates: Sequence[UpdateRecord]) -> str:
    rewards = [update.mean_reward for update in updates]
    if len(rewards) < 2:
        return f"{rewards[0]:.3f} in the first update" if rewards else "no update yet"
    count = max(1, len(rewards) // 3)
    span = f"{count} updates" if count > 1 else "update"
    first, last = fmean(rewards[:count]), fmean(rewards[-count:])
    return f"{first:.3f} in the first {span}, {last:.3f} in the last {span}"
