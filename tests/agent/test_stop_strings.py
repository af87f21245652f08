"""`sampling.stop`, on a real engine."""

from rollouts.analysis.replay.episode import _actions
from rollouts.models.chat import ChatFormat
from rollouts.types.pieces import Sampled, Stepped
from tests import tiny
from tests.agent.test_episode import Endless, play, tokens


def test_a_turn_ends_at_a_stop_string_and_nothing_past_it_is_sampled(model):
    chat, limits = ChatFormat(tiny.tokenizer()), {"max_turn_tokens": 400, "max_turns": 1}
    free = tokens(play(model, Endless(), **limits), Sampled)
    texts = [chat.text([each]) for each in free]
    end = next(  # after a false alarm: the string's last token has come before, by itself
        at + 1
        for at in range(2, len(free))
        if (texts[at - 1] + texts[at]).isascii() and free[at] in free[: at - 1]
    )
    reports = play(model, env := Endless(), stop="".join(texts[end - 2 : end]), **limits)
    assert tokens(reports, Sampled) == free[:end] != free
    assert env.engines[0].measure(0).report.sampled_tokens <= end + 1
    [turn] = (e.piece for e in reports if isinstance(getattr(e, "piece", None), Stepped))
    assert not turn.is_cut


def test_a_string_may_end_inside_a_token_or_a_character():
    chat = ChatFormat(tiny.tokenizer())
    ids, stops = chat.encode_turn("a本日b"), chat.stop_strings(("日", "im_e"))
    assert stops.end_in(ids[:2], ids[2:]) == 5 and stops.end_in([], ids[:6]) is None
    assert stops.end_in([], ids[-2:]) == 2


def test_a_replayed_turn_that_ends_in_a_stop_string_is_not_cut():
    chat = ChatFormat(tiny.tokenizer())
    ids = [5, *chat.as_sampled("a</s", is_cut=True)]
    row = {"token_ids": ids, "versions": [None, 0, 0, 0, 0], "messages": [{"content": ""}] * 2}
    row |= {"segment_starts": [0], "summary_starts": None, "stop_reason": "terminated"}
    assert [next(_actions(row, chat, e)).is_cut for e in (("</s",), ())] == [False, True]
