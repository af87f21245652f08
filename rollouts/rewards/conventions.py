"""Calls a reward function as verl or TRL would, whichever its parameters ask for."""

import inspect
import json
import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from msgspec import Struct

from rollouts.envs.messages import Message
from rollouts.rowfiles.keys import plain_key

SIGNATURES = (
    "verl's (data_source, solution_str, ground_truth, extra_info), or TRL's (prompts, "
    "completions, **columns)"
)


class Submission(Struct, frozen=True, kw_only=True):
    row: str
    source: str
    prompt: tuple[Message, ...]
    completion: tuple[Message, ...]
    """It ends with the reply that is graded."""
    answer: str
    """As JSON."""
    token_ids: tuple[int, ...] = ()
    version: int = 0
    updates: int = 0


class RewardFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        """Raises `TypeError` if it follows neither convention."""
        self._function, parameters = function, inspect.signature(function).parameters
        kinds = inspect.Parameter
        self._takes_any = any(each.kind is kinds.VAR_KEYWORD for each in parameters.values())
        named = (kinds.POSITIONAL_OR_KEYWORD, kinds.KEYWORD_ONLY)
        self._named = {name for name, each in parameters.items() if each.kind in named}
        self._is_trl = bool(self._named & {"prompts", "completions", "completion_ids"})
        self._is_verl = "solution_str" in self._named
        if self._takes_any and not self._named:  # it gets what both would give
            self._is_verl = self._is_trl = True
        if not (self._is_trl or self._is_verl):
            raise TypeError(f"the function must take {SIGNATURES}")

    def call(self, submission: Submission) -> Any:
        row = json.loads(submission.row)
        offered = _for_trl(submission, row) if self._is_trl else {}
        offered |= _for_verl(submission, row) if self._is_verl else {}
        spelled = {plain_key(name): value for name, value in offered.items()}
        for name in self._named - offered.keys():
            if plain_key(name) in spelled:
                offered[name] = spelled[plain_key(name)]
        wanted = {k: v for k, v in offered.items() if self._takes_any or k in self._named}
        return self._function(**wanted)

    def value(self, returned: Any) -> float | None:
        """None is TRL's way to pass over a task. Raises `ValueError` for anything else."""
        value = returned
        if self._is_trl and hasattr(value, "__len__") and len(value) == 1:
            value = value["score"] if isinstance(value, Mapping) else value[0]
        return None if value is None else finite_reward(value, returned)


def finite_reward(value: Any, returned: Any) -> float:
    if isinstance(value, Mapping):
        value = value.get("score")
    if hasattr(value, "__float__") and math.isfinite(value):
        return float(value)
    raise ValueError(f"the function returned {returned!r:.80}, not a finite number")


def _for_verl(submission: Submission, row: dict[str, Any]) -> dict[str, Any]:
    columns = {plain_key(name): value for name, value in row.items()}
    return {
        "data_source": columns.get("datasource", submission.source),
        "solution_str": submission.completion[-1].content,
        "ground_truth": json.loads(submission.answer),
        "extra_info": columns.get("extrainfo", row),
    }


def _for_trl(submission: Submission, row: dict[str, Any]) -> dict[str, Any]:
    """A batch of one. As in TRL, both sides are text where the row's prompt is."""
    columns = {name: [value] for name, value in row.items() if plain_key(name) != "prompt"}
    prompt: Any = [each.as_dict() for each in submission.prompt]
    completion: Any = [each.as_dict() for each in submission.completion]
    if not any(type(v) is list for k, v in row.items() if plain_key(k) in ("prompt", "messages")):
        prompt, completion = prompt[-1]["content"], completion[-1]["content"]
    return columns | {
        "prompts": [prompt],
        "completions": [completion],
        "completion_ids": [list(submission.token_ids)],
        "trainer_state": SimpleNamespace(
            global_step=submission.version, max_steps=submission.updates
        ),
        "log_extra": _ignore,
        "log_metric": _ignore,
    }


def _ignore(*_: object, **__: object) -> None:
    """TRL offers a function ways to log."""
