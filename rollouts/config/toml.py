"""Turns TOML and `--set` overrides into a struct, or into an error that names the key."""

import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher, get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from rollouts.base.errors import InputError
from rollouts.base.text_file import read_text

T = TypeVar("T")

_PROBLEM_AT = re.compile(r"(?s)(?P<problem>.*) - at (?P<in_key>`key` in )?`\$\.(?P<key>.*)`")
_TOML_TERMS = {" | null": "", "`object`": "a table", "Invalid enum value": "unknown value"}
_OTHER_TRAINERS_KEYS = {
    "lr": "train.learning_rate",
    **dict.fromkeys(["grad_clip", "clip_grad"], "train.max_grad_norm"),
    **dict.fromkeys(["save_freq", "save_steps", "save_interval"], "train.checkpoint_every"),
    "save_total_limit": "train.keep_checkpoints",
    "gradient_checkpointing": "train.activation_checkpointing",
    **dict.fromkeys(["num_generations", "n_samples_per_prompt"], "schedule.group_size"),
    **dict.fromkeys(["train_batch_size", "rollout_batch_size"], "schedule.groups_per_update"),
    **dict.fromkeys(["max_completion_length", "max_response_length"], "sampling.max_tokens"),
    "max_model_len": "sampling.max_context",
    **dict.fromkeys(["max_steps", "total_training_steps", "num_rollout"], "updates"),
    **dict.fromkeys(["test_freq", "eval_steps", "eval_interval"], "eval.every"),
}
"""Maps option names from verl, slime and TRL to Rollover's keys."""


def read_table(path: Path | None, overrides: Sequence[str]) -> dict[str, Any]:
    text = read_text(path) if path else ""
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        number = re.search(r"at line (\d+)", str(error))
        line = ": " + repr(text.split("\n")[int(number[1]) - 1][:80]) if number else ""
        raise InputError(f"{path}: is not valid TOML: {error}{line}") from error
    return overridden(table, overrides)


def overridden(table: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        _override(table, override)
    return table


def keys_of(kind: type) -> dict[str, inspect.Type]:
    """The type of every table and key, by dotted name."""
    return _keys_below(inspect.type_info(kind), "")


def _keys_below(schema: inspect.Type, prefix: str) -> dict[str, inspect.Type]:
    if isinstance(schema, inspect.VarTupleType):
        schema = schema.item_type
    keys: dict[str, inspect.Type] = {}
    for choice in schema.types if isinstance(schema, inspect.UnionType) else [schema]:
        for field in choice.fields if isinstance(choice, inspect.StructType) else ():
            keys[prefix + field.name] = field.type
            keys |= _keys_below(field.type, f"{prefix}{field.name}.")
    return keys


def _override(table: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise InputError(f"--set {override}: write it as key.path=value, such as updates=20.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # a bare word: the shell has taken its quotes
    *parents, last = key.split(".")
    node: Any = table
    for part in parents:
        if isinstance(node, dict):
            node = node.setdefault(part, {})
        elif isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            node = node[int(part)]
        else:
            node = None
    if not isinstance(node, dict):
        raise InputError(
            f"--set {override}: {'.'.join(parents)} is not a table of the config. "
            "A [[tasks]] entry is named by its number from 0, as in tasks.0.weight=2."
        )
    node[last] = value


def convert(
    table: dict[str, Any], kind: type[T], tagged: Callable[[dict[str, Any]], dict[str, Any]] = dict
) -> T:
    """Converts a table to `kind`. `tagged` adds union tags, after unknown keys are refused."""
    known = keys_of(kind)
    free = tuple(f"{key}." for key, each in known.items() if isinstance(each, inspect.DictType))
    for key in (each for each in _keys_in(table) if not each.startswith(free)):
        if key not in known:
            hint = _suggest_key(key, list(known))
            advice = (
                f"Did you mean {hint}?" if hint else "Remove it: docs/config.md lists the keys."
            )
            raise InputError(f"unknown key {key}. {advice}")
    try:
        return msgspec.convert(tagged(table), kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(_explained(error, known)) from error


def _explained(error: msgspec.ValidationError, known: dict[str, inspect.Type]) -> str:
    """The key, what is wrong with it, and what to write instead."""
    if not (found := _PROBLEM_AT.fullmatch(str(error))):
        return f"{error}."
    problem, key = found["problem"], found["key"]
    schema = known.get(re.sub(r"\[\d+\]", "", key))
    if found["in_key"] and isinstance(schema, inspect.DictType):
        schema = schema.key_type
    if isinstance(schema, inspect.LiteralType):
        problem += f". Use one of: {', '.join(map(str, schema.values))}"
    elif key == "train.keep_checkpoints":
        problem += '. Use a count from 1, or "all"'
    elif key in ("tasks", "teachers", "harnesses"):
        problem += f". Begin each entry with [[{key}]], in double brackets"
    elif key.endswith(".agent"):
        problem += '. Give the words of a command, as in ["python", "agent.py"]'
    for theirs, ours in _TOML_TERMS.items():
        problem = problem.replace(theirs, ours)
    return f"{key}: {problem}."


def _keys_in(node: object, prefix: str = "") -> Iterator[str]:
    if isinstance(node, list):
        for entry in node:
            yield from _keys_in(entry, prefix)
    elif isinstance(node, dict):
        for name, value in node.items():
            if "." in name:  # quoted in the file, so it is no path, whatever it looks like
                yield f'{prefix}"{name}"'
            yield from _keys_in(value, f"{prefix}{name}.")
            yield prefix + name


def _suggest_key(key: str, known: list[str]) -> str | None:
    """Guesses the intended key from a misspelling, a wrong table or another trainer's name."""
    name = key.lower().replace("-", "_").replace('"', "").rpartition(".")[2]
    if _OTHER_TRAINERS_KEYS.get(name) in known:
        return _OTHER_TRAINERS_KEYS[name]

    def is_near(other: str) -> bool:
        """Whether the names differ by at most one letter, or two for a long name."""
        its = other.rpartition(".")[2]
        unlike = max((Counter(name) - Counter(its)).total(), (Counter(its) - Counter(name)).total())
        return unlike <= 1 + (len(its) > 9) and SequenceMatcher(None, name, its).ratio() > 0.65

    return next(iter(get_close_matches(key.lower(), filter(is_near, known), 1, cutoff=0)), None)
