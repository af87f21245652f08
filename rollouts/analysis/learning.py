"""Says when a run is probably not learning what its user meant, and what to change."""

from collections.abc import Iterator

from rollouts.store.records import Status
from rollouts.types.pieces import GradingProblem

MIN_COUNT = 20
MIN_CALLS = 10
CUT_SHARE = 0.25
_GRADING = {
    GradingProblem.TIMED_OUT: (
        "the tests of {source} timed out for {count} trajectories, which earned 0. "
        "Unless the model's code hangs, raise sandbox.timeout_s."
    ),
    GradingProblem.NO_REWARD_FILE: (
        "the tests of {source} left no reward for {count} trajectories, which earned 0. Unless "
        "the model broke them, the column grader_output shows what their image lacks."
    ),
    GradingProblem.UNPAID: (
        "the agent of {source} wrote no reward for {count} trajectories that met a "
        "limit, which earned 0. Have it grade after an empty reply, or raise "
        "the limits in [sampling]."
    ),
    GradingProblem.IGNORED: (
        "the agent of {source} wrote a reward for {count} trajectories, which did not count. "
        'If it should, add "agent" to tasks.reward.'
    ),
}


def learning_problems(status: Status) -> list[str]:
    return list(_problems(status))


def _problems(status: Status) -> Iterator[str]:
    signs = status.signs
    if signs.turns >= MIN_COUNT and status.cut_turns > CUT_SHARE * signs.turns:
        yield (
            f"{status.cut_turns / signs.turns:.0%} of the turns were cut by a limit. Unless that "
            "is meant, raise sampling.max_turn_tokens, max_tokens or max_context."
        )
    for name, calls in signs.tools.items():
        if calls.count >= MIN_CALLS and calls.errors == calls.count:
            yield (
                f"all {calls.count:,} calls of the tool {name} failed, the last with "
                f"{calls.last_error!r}. Check it in harnesses.tools."
            )
    for name, own in signs.sources.items():
        for problem, count in own.problems.items():
            yield _GRADING[problem].format(count=f"{count:,}", source=name)
        if own.graded_replies >= MIN_COUNT and not (own.stated_answers or own.highest > 0):
            yield (
                f"no reply to {name} has stated an answer. Ask for one in \\boxed{{}} or after "
                '"Answer:", in the prompt or in harnesses.system.'
            )
        elif own.finished >= 2 * MIN_COUNT and own.lowest == own.highest:
            yield (
                f"all {own.finished:,} rewards of {name} were {own.lowest:g}, which teaches "
                "nothing. Try tasks.reward with `rollover check --replies`, or use other tasks."
            )
