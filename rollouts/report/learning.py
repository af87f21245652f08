"""Says when a run is probably not learning what its user meant, and what to change."""

from collections.abc import Iterator

from rollouts.store.records import Status

MIN_COUNT = 20
MIN_CALLS = 10
CUT_SHARE = 0.25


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
