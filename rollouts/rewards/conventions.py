"""Calls a reward function as verl, TRL or slime would, whichever its parameters ask for."""

import inspect
import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from itertools import count
from types import SimpleNamespace
from typing import Any

from msgspec import Struct, field

from rollouts.base.row_keys import lookup, plain_key, unpacked
from rollouts.types.messages import Message, as_text

SIGNATURES = (
    "verl's (data_source, solution_str, ground_truth, extra_info), TRL's (prompts, "
    "completions, **columns), or slime's (args, sample)"
)


class ToolScores(Struct, frozen=True):
    """What verl's tools gave: for each call, and by name from `calc_reward`."""

    steps: tuple[float, ...] = ()
    final: dict[str, float] = {}


class Submission(Struct, frozen=True, kw_only=True):
    row: str
    source: str
    prompt: tuple[Message, ...]
    completion: tuple[Message, ...]
    """The messages after the prompt, ending with the reply that is graded."""
    response: str
    """All the text after the prompt, as `response_text` gives it."""
    answer: str
    """The row's reference answer, as JSON."""
    token_ids: tuple[int, ...] = ()
    version: int = 0
    updates: int = 0
    is_cut: bool = False
    tool_scores: ToolScores = field(default_factory=ToolScores)
    options: dict[str, Any] = {}
    """The source's `reward_args`."""


class FunctionScore(Struct, frozen=True):
    value: float | None
    """None if the function skipped the task, as TRL allows."""
    parts: dict[str, float] = {}
    """The numbers in the dict that the function returned."""


class RewardFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        """Raises `TypeError` if the function follows none of the conventions."""
        self._function, parameters = function, inspect.signature(function).parameters
        kinds = inspect.Parameter
        self._takes_any = any(each.kind is kinds.VAR_KEYWORD for each in parameters.values())
        named = (kinds.POSITIONAL_OR_KEYWORD, kinds.KEYWORD_ONLY)
        self._named = {name for name, each in parameters.items() if each.kind in named}
        self._is_trl = bool(self._named & {"prompts", "completions", "completion_ids"})
        self._is_verl = "solution_str" in self._named
        if self._takes_any and not self._named:  # only **kwargs: pass the arguments of both
            self._is_verl = self._is_trl = True
        first = [*parameters][:2]
        self._is_slime = first in (["args", "sample"], ["args", "samples"]) and not (
            self._is_trl or self._is_verl
        )
        self.takes_batches = first[1] == "samples" if self._is_slime else not self._is_verl
        self._score_key = "score"
        if not (self._is_trl or self._is_verl or self._is_slime):
            raise TypeError(f"the function must take {SIGNATURES}")

    def call(self, batch: Sequence[Submission]) -> Any:
        """Calls the function on submissions for one task: just one, unless `takes_batches`."""
        if self._is_slime:
            options, samples = batch[0].options, [*map(_for_slime, batch, count())]
            self._score_key = options.get("reward_key", "score")
            args = SimpleNamespace(**{"reward_key": None} | options)
            return self._function(args, samples if self.takes_batches else samples[0])
        offered = _for_trl(batch) if self._is_trl else {}
        offered |= _for_verl(batch[0]) if self._is_verl else {}
        offered |= batch[0].options
        spelled = {plain_key(name): value for name, value in offered.items()}
        for name in self._named - offered.keys():
            if plain_key(name) in spelled:
                offered[name] = spelled[plain_key(name)]
        wanted = {k: v for k, v in offered.items() if self._takes_any or k in self._named}
        return self._function(**wanted)

    def scores(self, returned: Any, wanted: int) -> list[FunctionScore]:
        """Parses the function's result. Raises `ValueError` unless it holds `wanted` scores."""
        is_list = (
            (self._is_trl or self.takes_batches)
            and hasattr(returned, "__len__")
            and getattr(returned, "ndim", 1) != 0
        )
        values = (
            list(returned) if is_list and not isinstance(returned, Mapping | str) else [returned]
        )
        if len(values) != wanted:
            raise ValueError(f"the function returned {returned!r:.80} for {wanted} completions")
        return [self._score(each, returned) for each in values]

    def _score(self, value: Any, returned: Any) -> FunctionScore:
        if value is None or (self._is_trl and hasattr(value, "__float__") and math.isnan(value)):
            return FunctionScore(None)
        parts = {}
        for name, each in value.items() if isinstance(value, Mapping) else ():
            with suppress(TypeError, ValueError, OverflowError, RuntimeError):
                parts[as_text(str(name))] = finite_reward(each, each)
        return FunctionScore(finite_reward(parts.get(self._score_key, value), returned), parts)


def finite_reward(value: Any, returned: Any) -> float:
    if isinstance(value, Mapping):
        value = value.get("score")
    if hasattr(value, "__float__") and math.isfinite(value):
        return float(value)
    raise ValueError(f"the function returned {returned!r:.80}, not a finite number")


def response_text(
    decode: Callable[[Sequence[int]], str],
    turns: Iterable[tuple[Sequence[int] | str, Sequence[int] | str]],
) -> str:
    """Builds verl's `solution_str`: all turns and the text between them, without special tokens.

    Each turn is a pair: what was read before it, and what was sampled. Either may be text already.
    """
    return "".join(e if isinstance(e, str) else decode(e) for turn in turns for e in turn)


def _for_verl(submission: Submission) -> dict[str, Any]:
    """Builds verl's arguments. `num_turns` counts the prompt, replies and observations between."""
    row = json.loads(submission.row)
    columns = {plain_key(name): value for name, value in row.items()}
    extra = columns.get("extrainfo", row) or {}
    turns = 2 * sum(each.role == "assistant" for each in submission.completion)
    added: dict[str, Any] = {
        "num_turns": turns,
        "rollout_reward_scores": submission.tool_scores.final,
    }
    added |= (
        {"tool_rewards": [*submission.tool_scores.steps]} if submission.tool_scores.final else {}
    )
    return {
        "data_source": columns.get("datasource", submission.source),
        "solution_str": submission.response,
        "ground_truth": json.loads(submission.answer),
        "extra_info": extra | added if isinstance(extra, dict) else extra,
    }


def _for_slime(submission: Submission, index: int) -> Any:
    """A `Sample`: slime's own, if the function's file has imported that."""
    row, prompt = json.loads(submission.row), submission.prompt
    metadata = lookup(row, "metadata") or {}
    fields = {
        "index": index,
        "prompt": prompt[0].content if len(prompt) == 1 else [each.as_dict() for each in prompt],
        "response": submission.response,
        "response_length": len(submission.token_ids),
        "tokens": [*submission.token_ids],
        "label": row["label"] if "label" in row else json.loads(submission.answer),
        "metadata": unpacked(metadata) if isinstance(metadata, str) else metadata,
    }
    slime = sys.modules.get("slime.utils.types")
    kind, statuses = (slime.Sample, slime.Sample.Status) if slime else (SimpleNamespace, _Status)
    return kind(**fields, status=statuses("truncated" if submission.is_cut else "completed"))


class _Status(StrEnum):
    COMPLETED = "completed"
    TRUNCATED = "truncated"


def _for_trl(batch: Sequence[Submission]) -> dict[str, Any]:
    """Builds TRL's arguments. Prompts and completions are text if the row's prompt is text."""
    rows, submission = [json.loads(each.row) for each in batch], batch[0]
    columns = {e: [row[e] for row in rows] for e in rows[0] if plain_key(e) != "prompt"}
    is_chat = any(
        type(v) is list for k, v in rows[0].items() if plain_key(k) in ("prompt", "messages")
    )

    def shaped(messages: Sequence[Message]) -> Any:
        return [each.as_dict() for each in messages] if is_chat else messages[-1].content

    return columns | {
        "prompts": [shaped(each.prompt) for each in batch],
        "completions": [shaped(each.completion) for each in batch],
        "completion_ids": [list(each.token_ids) for each in batch],
        "trainer_state": SimpleNamespace(
            global_step=submission.version, max_steps=submission.updates
        ),
        "log_extra": _ignore,
        "log_metric": _ignore,
    }


def _ignore(*_: object, **__: object) -> None:
    """Stands in for the logging callbacks that TRL passes to a reward function."""
