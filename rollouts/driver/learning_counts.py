"""Counts what shows whether a run learns what its user meant. Each is over the whole run."""

from collections.abc import Mapping
from math import isfinite

from rollouts.driver.breakdowns import count_in
from rollouts.store.breakdown import Breakdown
from rollouts.store.records import GroupRecord, SourceCounts, Status, ToolCounts
from rollouts.types.pieces import Stepped

QUOTED_CHARACTERS = 100
MAX_PARTS = 32
"""The most reward parts counted per source, since a function may name parts after tasks."""


def count_turn(status: Status, turn: Stepped, group: GroupRecord | None) -> None:
    """`group` is needed only where the turn was graded."""
    counts = status.signs
    counts.turns += 1
    status.cut_turns += bool(turn.is_cut)
    for call, result in zip(turn.calls, turn.results or [turn.observation], strict=False):
        status.tool_errors += call.has_failed
        if call.tool:
            own = counts.tools.setdefault(call.tool, ToolCounts())
            own.count, own.errors = own.count + 1, own.errors + call.has_failed
            own.last_error = result[:QUOTED_CHARACTERS] if call.has_failed else own.last_error
    if group is not None:
        graded = counts.sources.setdefault(group.source_name, SourceCounts())
        graded.graded_replies += turn.states_answer is not None
        graded.stated_answers += bool(turn.states_answer)
        if grading := turn.grading:
            count_parts(status, group, grading.parts | grading.function_parts)
            if grading.problem:
                graded.problems[grading.problem] = graded.problems.get(grading.problem, 0) + 1


def count_parts(status: Status, group: GroupRecord, parts: Mapping[str, float]) -> None:
    sums = status.signs.sources.setdefault(group.source_name, SourceCounts()).parts
    for name, value in parts.items():
        if name in sums or len(sums) < MAX_PARTS:
            count, total = sums.get(name, (0, 0.0))
            sums[name] = count + 1, total + value
    count_in(status, group, Breakdown(parts={e: (1, parts[e]) for e in parts if e in sums}))


def count_reward(status: Status, source: str, reward: float, is_eval: bool = False) -> None:
    """Counts a reward. For an evaluation source, tracks only the lowest, capped at 0."""
    if not isfinite(reward):
        return
    own = status.signs.sources.setdefault(source, SourceCounts())
    if is_eval:
        own.lowest = min(own.lowest, reward)
        return
    own.lowest = min(own.lowest, reward) if own.finished else reward
    own.highest = max(own.highest, reward) if own.finished else reward
    own.finished += 1
    mean, count = status.mean_reward or 0.0, sum(e.finished for e in status.signs.sources.values())
    status.mean_reward = mean + (reward - mean) / count
