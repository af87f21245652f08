"""Environments for the tasks of reasoning-gym and GEM. They are hosted like a user's own class."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from rollouts.rewards.answers import final_answer

_GLOBAL_RANDOMNESS = threading.Lock()


class ReasoningGym:
    def __init__(self, task: dict[str, Any]) -> None:
        create = _package("reasoning_gym", "reasoning-gym").create_dataset
        self._dataset = create(task["name"], **task["options"] | {"size": 1, "seed": task["seed"]})
        self._entry = self._dataset[0]

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        return f"{self._entry['question']}\n\nPut your final answer in <answer></answer> tags.", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        try:
            score = self._dataset.score_answer(final_answer(action), self._entry)
        except Exception:  # some scorers raise at an answer in the wrong form
            self._dataset.score_answer(self._entry["answer"], self._entry)  # a broken scorer raises
            score = 0.0
        return "", score, True, False, {}


class Gem:
    """A GEM environment. GEM uses the global RNGs, so each call locks them and sets their state."""

    def __init__(self, task: dict[str, Any]) -> None:
        self._numpy, self._seed = import_module("numpy.random"), task["seed"]
        self._states = (
            random.Random(self._seed).getstate(),
            self._numpy.RandomState(self._seed).get_state(),
        )
        with self._own_randomness():
            self._env = _package("gem", "gem-llm").make(task["name"], **task["options"])

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        with self._own_randomness():
            observation, info = self._env.reset(seed=self._seed)
        return _with_suffix(observation, info), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        with self._own_randomness():
            observation, reward, terminated, truncated, info = self._env.step(action)
        shown = _with_suffix(observation, {} if terminated or truncated else info)
        return shown, reward, terminated, truncated, {}

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        with _GLOBAL_RANDOMNESS:
            random.setstate(self._states[0])
            self._numpy.set_state(self._states[1])
            yield
            self._states = random.getstate(), self._numpy.get_state()


def _with_suffix(observation: str, info: dict[str, Any]) -> str:
    """Adds the prefix and suffix from `info`, where GEM's games put the board and the prompt."""
    return "\n".join(filter(None, (info.get("prefix"), observation, info.get("suffix"))))


def _package(module: str, distribution: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}. Run `pip install {distribution}`") from error
