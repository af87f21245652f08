from itertools import accumulate, count

import pytest
from msgspec.structs import replace

from rollouts.agent.context import SUMMARY_REQUEST
from rollouts.types.pieces import Rewritten, Sampled, SummaryAsked
from tests.playing import player

ENV = """
    class Env:
        def __init__(self, task): self.task, self.turn = task, 0
        def reset(self, seed): return "The task.", {}
        def step(self, action):
            self.turn += 1
            return f"seen {self.turn}" + "." * self.task.get(str(self.turn), 0), 1, False, False, {}
"""
LIMIT = 800


def managed(tmp_path, context, *settings):
    limits = "sampling={max_turns=30, max_turn_tokens=12}"
    harness = f"harnesses=[{{context='{context}'}}]"
    return player(tmp_path, "tasks.0.env=e.py:Env", harness, limits, *settings, e=ENV)


def said(start=0):
    return (f"said {number}" for number in count(start))


@pytest.mark.parametrize("context", ["truncate", "compact"])
async def test_a_long_episode_stays_within_its_context_and_stores_just_what_was_read(
    tmp_path, context
):
    async with managed(tmp_path, context) as p:
        played = await p.play({}, said(), max_context=LIMIT)
    assert (played.result.stop_reason, played.result.reward) == ("max_turns", 30)
    segment, requests = [], iter(played.requests)
    for piece in played.pieces:
        if isinstance(piece, Sampled):
            assert list(next(requests).token_ids) == segment
        segment = [*([] if isinstance(piece, Rewritten) else segment), *piece.token_ids]
        assert len(segment) <= LIMIT
    segments = 1 + sum(isinstance(each, Rewritten) for each in played.pieces)
    assert len({each.seed for each in played.requests}) == segments > 1
    assert any(isinstance(each, SummaryAsked) for each in played.pieces) == (context == "compact")
    assert all(each.startswith(played.contexts[0]) for each in played.contexts)
    assert "seen 29" in played.contexts[-1]


async def test_a_summary_takes_the_place_of_all_but_the_last_turn(tmp_path):
    async with managed(tmp_path, "compact") as p:
        played = await p.play({}, said(), max_context=LIMIT)
    at = next(n for n, each in enumerate(played.contexts) if SUMMARY_REQUEST in each)
    turns = [
        each.partition("\n")[2][:12] for each in played.contexts[at + 1].split("<|im_start|>")[1:]
    ]
    texts = ["The task.", f"said {at}", "Those are", f"said {at - 1}", f"seen {at}", ""]
    assert [turn[: len(text)] for turn, text in zip(turns, texts, strict=True)] == texts


@pytest.mark.parametrize("context", ["truncate", "compact"])
async def test_an_episode_that_is_cut_at_any_commit_goes_on_to_the_same_tokens(tmp_path, context):
    async with managed(tmp_path, context, "sampling.max_turns=22") as p:
        whole = await p.play({}, said(), max_context=LIMIT)
        turns = list(accumulate(isinstance(each, Sampled) for each in whole.pieces))
        for cut, piece in enumerate(whole.pieces):
            is_with_the_last = (
                isinstance(piece, SummaryAsked | Rewritten) and not whole.pieces[cut - 1].token_ids
            )
            if cut and not is_with_the_last:
                rest = await p.play({}, said(turns[cut - 1]), whole.added[:cut], LIMIT)
                assert [e.token_ids for e in rest.pieces] == [
                    e.token_ids for e in whole.pieces[cut:]
                ]


@pytest.mark.parametrize("context", ["keep", "truncate", "compact"])
async def test_an_observation_that_can_never_fit_truncates_the_episode(tmp_path, context):
    async with managed(tmp_path, context) as p:
        result = (await p.play({"3": LIMIT}, said(), max_context=LIMIT)).result
    assert (result.stop_reason, result.reward) == ("max_context", 3)


async def test_summaries_count_against_the_budget_of_tokens(tmp_path):
    async with managed(tmp_path, "compact") as p:
        for budget in range(60, 110):
            p.config = replace(p.config, sampling=replace(p.config.sampling, max_tokens=budget))
            pieces = (await p.play({}, said(), max_context=LIMIT)).pieces
            assert (
                sum(len(each.token_ids) for each in pieces if isinstance(each, Sampled)) == budget
            )
