"""Counts what shows whether a run learns what its user meant. Each is over the whole run."""

from math import isfinite

from rollouts.store.records import SourceSigns, Status, Stepped, ToolSigns

QUOTED_CHARACTERS = 100


def count_turn(status: Status, turn: Stepped, source: str | None) -> None:
    """`source` is needed only where the turn was graded for an answer."""
    signs = status.signs
    signs.turns += 1
    status.cut_turns += bool(turn.is_cut)
    for call, result in zip(turn.calls, turn.results or [turn.observation], strict=False):
        status.tool_errors += call.has_failed
        if call.tool:
            own = signs.tools.setdefault(call.tool, ToolSigns())
            own.count, own.errors = own.count + 1, own.errors + call.has_failed
            own.last_error = result[:QUOTED_CHARACTERS] if call.has_failed else own.last_error
    if source is not None:
        graded = signs.sources.setdefault(source, SourceSigns())
        graded.graded_replies += 1
        graded.stated_answers += bool(turn.states_answer)


def count_reward(status: Status, source: str, reward: float) -> None:
    """Of a trajectory that is not an evaluation's."""
    if not isfinite(reward):
        return
    own = status.signs.sources.setdefault(source, SourceSigns())
    own.lowest = min(own.lowest, reward) if own.finished else reward
    own.highest = max(own.highest, reward) if own.finished else reward
    own.finished += 1
    mean, count = status.mean_reward or 0.0, sum(e.finished for e in status.signs.sources.values())
    status.mean_reward = mean + (reward - mean) / count
