"""Calls a user's reward function on a stored trajectory, in the way that its parameters ask for."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from rollouts.errors import InputError
from rollouts.runs import Trajectory
from rollouts.user_code import describe

ANSWER_KEYS = ("ground_truth", "answer", "label", "solution")


class GradeError(Exception):
    """The function gave no reward, which is not a reward of zero. The message says why."""


class Grader:
    def __init__(self, function: Callable[..., Any], loop: asyncio.Runner) -> None:
        self._function = function
        self._loop = loop
        self._parameters = inspect.signature(function).parameters
        self._arguments: Callable[[Trajectory], dict[str, Any]] | None = None
        if "solution_str" in self._parameters:
            self._arguments = _for_verl
        elif "completions" in self._parameters:
            self._arguments = _for_trl
        else:
            try:
                inspect.signature(function).bind(None)
            except TypeError:
                raise InputError(
                    "--rescore: the function must take (trajectory); or verl's (data_source, "
                    "solution_str, ground_truth, extra_info); or TRL's (prompts, completions, "
                    "**columns)."
                ) from None

    def grade(self, trajectory: Trajectory) -> float:
        """On the calling thread, so that a function may use signals."""
        try:
            returned = self._call(trajectory)
            if inspect.iscoroutine(returned):
                returned = self._loop.run(returned)
            value = returned[0] if self._arguments is _for_trl else returned
            value = value["score"] if isinstance(value, Mapping) else value
            if hasattr(value, "__float__") and math.isfinite(value):
                return float(value)
        except (Exception, SystemExit) as error:
            raise GradeError(describe("the function", error)) from error
        raise GradeError(f"the function returned {returned!r:.80}, not a finite number")

    def _call(self, trajectory: Trajectory) -> Any:
        if self._arguments is None:
            return self._function(trajectory)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        offered = self._arguments(trajectory).items()
        return self._function(**{k: v for k, v in offered if takes_any or k in self._parameters})


def _last_action(trajectory: Trajectory) -> str:
    return trajectory.messages[-2]["content"]


def _for_verl(trajectory: Trajectory) -> dict[str, Any]:
    row = trajectory.task
    places = [each for each in (row.get("reward_model"), row) if isinstance(each, dict)]
    answers = (place[key] for place in places for key in ANSWER_KEYS if key in place)
    return {
        "data_source": row.get("data_source", trajectory.source),
        "solution_str": _last_action(trajectory),
        "ground_truth": next(answers, None),
        "extra_info": row.get("extra_info", row),
    }


def _for_trl(trajectory: Trajectory) -> dict[str, Any]:
    """A batch of one. As in TRL, a completion is messages where the row's prompt is."""
    prompt = trajectory.task.get("prompt", trajectory.messages[0]["content"])
    completion = trajectory.messages[1:-1] if isinstance(prompt, list) else _last_action(trajectory)
    tokens = zip(trajectory.token_ids, trajectory.versions, strict=True)
    return {name: [value] for name, value in trajectory.task.items() if name != "prompt"} | {
        "prompts": [prompt],
        "completions": [completion],
        "completion_ids": [[token for token, version in tokens if version is not None]],
    }
