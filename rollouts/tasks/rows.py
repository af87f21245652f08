"""Tells what a task's row holds: a problem, a synthesized task, or input for a hosted class."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from rollouts.base.seeds import derive_seed
from rollouts.config.schema import Config
from rollouts.config.sources.common import HostedSource, SeededSource, SourceConfig
from rollouts.config.sources.files import PromptSource
from rollouts.config.sources.synthesized import SynthesizedSource
from rollouts.envs.synthesized.factory import is_on_a_library
from rollouts.tasks.bundles import read_bundle
from rollouts.tasks.problems import problem_of
from rollouts.types.problems import Problem
from rollouts.types.synthesized import ASSIGNMENT_TYPES, SynthesizedRow, row_of
from rollouts.types.tasks import Task

_read_library = lru_cache(maxsize=8)(read_bundle)


class Bundle(NamedTuple):
    """The data that a task needs beside its row. It is sent with the task: nodes share no disk."""

    data: bytes = b""
    is_kept: bool = False
    """Whether workers cache the bundle, so that it is sent to each only once."""


def seeded_task(config: Config, number: int, index: int) -> Task:
    source = config.tasks[number]
    assert isinstance(source, SeededSource)
    return source.task(derive_seed(config.seed, "gym", number, index, bits=31))


def is_synthesized(source: SourceConfig, row: dict[str, Any]) -> bool:
    is_plain = type(source) is PromptSource and not source.rewards
    return (is_plain or isinstance(source, SynthesizedSource)) and "bundle" in row and "type" in row


def synthesized_row(source: SourceConfig, task: Task) -> SynthesizedRow | None:
    """Returns the parsed row of a synthesized task, or None for a user's own task."""
    if isinstance(source, HostedSource) or not is_synthesized(source, json.loads(task.row)):
        return None
    return row_of(task)


def assigned_row(source: SourceConfig, task: Task) -> SynthesizedRow | None:
    """Returns the parsed row of an assignment, or None for any other task."""
    row = synthesized_row(source, task)
    return row if row and row.type in ASSIGNMENT_TYPES else None


def problem_in(source: SourceConfig, task: Task) -> Problem | None:
    """Returns the task's problem, or None if the task is synthesized or has an environment."""
    if not isinstance(source, PromptSource) or is_synthesized(source, row := json.loads(task.row)):
        return None
    return problem_of(row, source)


def bundle_of(source: SourceConfig, task: Task, bundles: Path) -> Bundle:
    if not (row := synthesized_row(source, task)):
        return Bundle()
    is_kept = is_on_a_library(row)
    return Bundle((_read_library if is_kept else read_bundle)(bundles, row.bundle), is_kept)
