"""Makes the environment that a task is played in."""

import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollouts.code_versions import uses_global_state
from rollouts.config import Config, SourceConfig
from rollouts.envs.builtin import BuiltIn, is_on_a_library
from rollouts.envs.bundles import read_bundle
from rollouts.envs.problems import Problem, problem_of
from rollouts.envs.protocol import Environment, Task
from rollouts.envs.rows import ASSIGNMENT_TYPES, Row
from rollouts.envs.user.environment import Hosts, UserEnvironment
from rollouts.seeds import derive_seed

_ROW = msgspec.json.Decoder(Row)
_GYMS = Path(__file__).with_name("user") / "gyms.py"
_read_library = lru_cache(maxsize=8)(read_bundle)


class Bundle(NamedTuple):
    """What a task needs beside its row. It travels with the task, as nodes share no disk."""

    data: bytes = b""
    is_kept: bool = False
    """A catalog that has had it once does not need it again."""


class Catalog:
    def __init__(self, config: Config, texts: Mapping[str, bytes] = {}) -> None:
        self._built_in = BuiltIn()
        self._hosts = {
            number: Hosts(kind, config.env.timeout_s, is_isolated(source, texts), texts)
            for number, source in enumerate(config.tasks)
            if (kind := class_of(source))
        }

    def environment(self, source: int, task: Task, bundle: bytes) -> Environment:
        if source in self._hosts:
            return UserEnvironment(self._hosts[source], task.row)
        return self._built_in.environment(row_of(task), bundle)

    async def close(self) -> None:
        for hosts in self._hosts.values():
            await hosts.close()


def is_isolated(source: SourceConfig, texts: Mapping[str, bytes]) -> bool:
    """Whether each episode has a process of its own."""
    if source.isolate is None:
        return bool(source.env and uses_global_state(source.env, texts))
    return source.isolate


def class_of(source: SourceConfig) -> str | None:
    """The one that is hosted for its tasks, if any is."""
    adapter = "ReasoningGym" if source.reasoning_gym else "Gem"
    return f"{_GYMS}:{adapter}" if source.gym else source.env


def gym_task(config: Config, source: int, index: int) -> Task:
    name, options = config.tasks[source].gym, config.tasks[source].options
    seed = derive_seed(config.seed, "gym", source, index, bits=31)
    row = json.dumps({"name": name, "options": options, "seed": seed}, default=str)
    return Task(f"{name}:{seed}", row)


def is_synthesized(source: SourceConfig, row: dict[str, Any]) -> bool:
    is_plain = not (class_of(source) or source.rewards or source.agent)
    return is_plain and "bundle" in row and "type" in row


def synthesized_row(source: SourceConfig, task: Task) -> Row | None:
    """None for a task of the user's own."""
    if class_of(source) or not is_synthesized(source, json.loads(task.row)):
        return None
    return row_of(task)


def assigned_row(source: SourceConfig, task: Task) -> Row | None:
    """None unless it is an assignment."""
    row = synthesized_row(source, task)
    return row if row and row.type in ASSIGNMENT_TYPES else None


def problem_in(source: SourceConfig, task: Task) -> Problem | None:
    """None for a task that has an environment."""
    if class_of(source) or is_synthesized(source, row := json.loads(task.row)):
        return None
    return problem_of(row, source)


def row_of(task: Task) -> Row:
    return _ROW.decode(task.row)


def bundle_of(source: SourceConfig, task: Task, bundles: Path) -> Bundle:
    if not (row := synthesized_row(source, task)):
        return Bundle()
    is_kept = is_on_a_library(row)
    return Bundle((_read_library if is_kept else read_bundle)(bundles, row.bundle), is_kept)
