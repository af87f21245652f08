"""One trajectory's life, as spans that follow each other without a gap."""

from collections.abc import Iterable

from rollouts.store.pace import Activity, Span
from rollouts.types.pieces import Branched, Piece, Prompted, Sampled, Stepped


def turn_to(spans: list[Span], doing: Activity | None, at_s: float) -> None:
    """Ends the last span at `at_s`, and starts a span of `doing` unless that is None."""
    if spans:
        at_s = spans[-1].end_s = max(at_s, spans[-1].start_s)
        if at_s == spans[-1].start_s and len(spans) > 1:
            spans.pop()
    if spans and spans[-1].doing is doing:
        spans[-1].end_s = None
    elif doing:
        spans.append(Span(doing, at_s))


def doing_after(piece: Piece) -> Activity:
    if isinstance(piece, Sampled):
        return Activity.TOOL_CALL if piece.ends_turn else Activity.SAMPLING
    return Activity.QUEUED


def timeline_of(pieces: Iterable[Piece], started_s: float, ended_s: float | None) -> list[Span]:
    spans, at_s = [Span(Activity.RESET, started_s)], started_s
    was_last_turn = False
    for piece in pieces:
        if isinstance(piece, Prompted | Branched | Sampled | Stepped):  # others come with these
            at_s = piece.at_s
        if isinstance(piece, Sampled):
            turn_to(spans, Activity.SAMPLING, at_s - piece.sampling_s)
        turn_to(spans, doing_after(piece), at_s)
        was_last_turn = isinstance(piece, Stepped) and not piece.token_ids
    if ended_s is not None:
        turn_to(spans, None, at_s if was_last_turn else ended_s)
    return spans
