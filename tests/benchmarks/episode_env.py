"""An environment that acts out a workload's episodes, for a model with one token to a letter."""

import asyncio
import random
import string
from collections import Counter

STARTED = Counter()
"""Siblings get the same row and seed, so they take its episodes in the order that they start."""


class Reenactment:
    def __init__(self, task):
        episodes = task["episodes"]
        self.task, self.turns = task, iter(episodes[STARTED[task["id"]] % len(episodes)])
        STARTED[task["id"]] += 1

    async def reset(self, seed=None):
        self.turn = next(self.turns)
        prompt = letters(self.task["prompt_tokens"], random.Random(seed))
        return prompt, {"max_turn_tokens": self.turn["output_tokens"]}

    async def step(self, action):
        await asyncio.sleep(self.turn["tool_seconds"])
        observation = letters(self.turn["observation_tokens"], random)
        self.turn = next(self.turns, None)
        if self.turn is None:
            return observation, random.random(), True, False, {}
        return observation, 0.0, False, False, {"max_turn_tokens": self.turn["output_tokens"]}


def letters(count, rng):
    return "".join(rng.choices(string.ascii_lowercase, k=count))
