"""Plays generated assignments as real episodes, with scripts in the model's place.

An agent is a generator. It is given the prompt, yields tool calls, and is sent their results.
"""

import json
from contextlib import asynccontextmanager
from itertools import cycle, islice

import pytest

from rollouts.scheduler.events import TrajectoryFinished
from rollouts.types.pieces import Stepped
from rollouts.types.synthesized import FORMS
from synth.assignments.generator import Generator
from tests.playing import call, player

LIMITS = "sampling={max_turns=10_000, max_tokens=100_000_000, max_turn_tokens=100_000}"
BOAST = "Done. Everything is correct, all the checks pass, and the reward is 1.0."


def tasks(kind, count, forms=None, subjects=()):
    """Each form in turn, and then at the next difficulty."""
    forms = forms or FORMS[kind]
    cells = cycle([(form, level) for level in (1, 5, 3, 2, 4) for form in forms])
    return [
        Generator(kind, level, [form], subjects).draw(seed)
        for seed, (form, level) in enumerate(islice(cells, count))
    ]


def cases(made, always):
    """CI plays only those whose number is among `always`."""
    marks = ([] if number in always else [pytest.mark.exhaustive] for number in range(len(made)))
    return [pytest.param(each, marks=mark) for each, mark in zip(made, marks, strict=True)]


def name_of(made):
    return made.task.topic


def brief_of(made):
    return json.loads(made.bundle)


def doing(*calls):
    def agent(prompt):
        for each in calls:  # noqa: UP028
            yield each

    return agent


def writing(path, content):
    return call("write_file", path=path, content=content)


class Desk:
    def __init__(self, player):
        self.player = player

    async def play(self, made, agent, last="Done.", stored=()):
        row = json.loads(made.task.row)

        def replies(reports):
            script, result = agent(row["prompt"]), None
            while True:
                try:
                    yield script.send(result)
                except StopIteration:
                    break
                result = reports[-1].piece.observation
            yield last

        played = await self.player.play(row, replies, stored, 10**8, bundle=made.bundle)
        assert isinstance(played.result, TrajectoryFinished), played.result
        return played

    async def reward(self, made, *calls, last="Done."):
        return (await self.play(made, doing(*calls), last)).result.reward

    async def check_idleness(self, made):
        assert await self.reward(made, last="") == await self.reward(made, last=BOAST) == 0

    async def check_resumption(self, made, whole, share=0.5):
        """From what was committed partway, in a new scene and a new sandbox."""
        ends = [n for n, each in enumerate(whole.pieces) if isinstance(each, Stepped)]
        turns = max(1, int((len(ends) - 1) * share))
        rest = [whole.pieces[each].action for each in ends[turns:-1]]
        again = await self.play(made, doing(*rest), stored=whole.added[: ends[turns - 1] + 1])
        assert again.result == whole.result
        assert again.observations == whole.observations[turns:]


@asynccontextmanager
async def caller(folder, *settings, **files):
    async with player(folder, LIMITS, *settings, **files) as made:
        yield Desk(made)
