"""Reads a config's task files, and refuses any row that could not be played."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, permutations
from pathlib import Path
from typing import Any

import msgspec
from msgspec.json import decode

from rollouts.base.errors import InputError
from rollouts.base.row_keys import lookup
from rollouts.config.schema import Config
from rollouts.config.sources.common import SourceConfig
from rollouts.config.sources.files import AgentSource, HarborSource, PromptSource, VerifiersSource
from rollouts.config.sources.synthesized import AssignmentSource
from rollouts.config.values import is_code
from rollouts.envs.assignments.catalog import brief_of
from rollouts.envs.synthesized.repair import RepairBundle, repair_bundle_problem
from rollouts.rewards.grader import built_in_reward, rewards_for
from rollouts.sandbox.images import image_flaw
from rollouts.tasks.bundles import bundles_beside, read_bundle, write_bundle
from rollouts.tasks.files.reader import FileRow
from rollouts.tasks.harbor import read_harbor
from rollouts.tasks.problems import PROMPT_KEYS, keys_text, problem_of
from rollouts.tasks.rows import is_synthesized, problem_in, synthesized_row
from rollouts.tasks.task_file import read_tasks
from rollouts.tasks.verifiers import read_verifiers
from rollouts.types.problems import Problem
from rollouts.types.synthesized import ASSIGNMENT_TYPES, SynthesizedRow
from rollouts.types.tasks import Task

TaskFiles = Mapping[int, list[Task]]
"""The tasks of each file, by the index of its source."""
_METADATA = ("id", "split")


def read_task_files(config: Config) -> TaskFiles:
    sources = config.tasks
    files = {number: _read(config, number) for number in config.task_files}
    for held_out, trained in permutations(files, 2):
        if not sources[held_out].eval or sources[trained].eval:
            continue
        known = {_duplicate_key(sources[trained], each) for each in files[trained]}
        for task in (e for e in files[held_out] if _duplicate_key(sources[held_out], e) in known):
            raise InputError(
                f"tasks[{held_out}] is for evaluation, but its task {task.id} is also in "
                f"{config.task_files[trained]}, which is trained. Remove it from one of them."
            )
    return files


def _duplicate_key(source: SourceConfig, task: Task) -> str:
    """Returns a key for finding duplicates: the prompt and files, or else the whole row."""
    problem = problem_in(source, task)
    if problem and problem.messages and not problem.harbor:
        asked = (" ".join(e.content.split()) for e in problem.messages if e.role != "system")
        return repr([*asked, *sorted(problem.files.items())])
    row = json.loads(task.row)
    return json.dumps({k: v for k, v in row.items() if k not in _METADATA} or row, sort_keys=True)


def has_solutions(source: SourceConfig, tasks: list[Task]) -> bool:
    """Whether all the tasks were synthesized from a graph, so the scripted solver can play them."""
    are_synthesized = all(is_synthesized(source, json.loads(each.row)) for each in tasks)
    return are_synthesized and not assignment_types(source, tasks)


def assignment_types(source: SourceConfig, tasks: list[Task]) -> set[str]:
    if isinstance(source, AssignmentSource):
        return {source.type}
    return {row.type for row in _synthesized_rows(source, tasks) if row.type in ASSIGNMENT_TYPES}


def needs_of(config: Config, files: TaskFiles) -> dict[str, int]:
    """Maps each assignment type in the run to the index of a source that has it."""
    sources = enumerate(config.tasks)
    return {e: n for n, one in sources for e in sorted(assignment_types(one, files.get(n, [])))}


def keep_bundles(config: Config, files: TaskFiles, folder: Path | None) -> None:
    """Checks the bundles beside each task file, and copies them to `folder` if it is given."""
    for number, tasks in files.items():
        source = config.tasks[number]
        file, rows = Path(config.task_files[number]), _synthesized_rows(source, tasks)
        for name, row in {row.bundle: row for row in rows}.items():
            data = read_bundle(bundles_beside(file), name)
            if row.type == "repair" and (
                problem := repair_bundle_problem(decode(data, type=RepairBundle))
            ):
                raise InputError(f"{file}: task {row.id} cannot be played: {problem}")
            try:
                if row.type in ASSIGNMENT_TYPES:
                    brief_of(row, data)
            except (ValueError, msgspec.DecodeError) as error:
                problem = f"task {row.id} does not go with its bundle ({error})"
                raise InputError(f"{file}: {problem}. Write the file again.") from error
            if folder:
                write_bundle(folder, data)


def changed_files(config: Config, stored: TaskFiles) -> list[str]:
    """Lists the task files that can still be read, but no longer hold the stored tasks."""
    changed = []
    for number, tasks in stored.items():
        with suppress(InputError):
            if [e.row for e in _read(config, number)] != [e.row for e in tasks]:
                changed.append(config.task_files[number])
    return changed


def _synthesized_rows(source: SourceConfig, tasks: list[Task]) -> Iterator[SynthesizedRow]:
    likely = (each for each in tasks if '"bundle"' in each.row)  # avoids parsing other rows
    return filter(None, (synthesized_row(source, each) for each in likely))


def _read(config: Config, number: int) -> list[Task]:
    source, file = config.tasks[number], Path(config.task_files[number])
    if isinstance(source, VerifiersSource):
        return read_verifiers(source)
    if isinstance(source, HarborSource):
        tasks = read_harbor(file, config.sandbox.images)
        for task in tasks:
            try:
                _check_problem(config, source, json.loads(task.row))
            except ValueError as error:
                raise InputError(f"{file}: the task {task.id} {error}.") from error
        return tasks
    if not isinstance(source, PromptSource):
        return read_tasks(file)
    keys = [source.prompt_key] if source.prompt_key else list(chain(*PROMPT_KEYS))
    return read_tasks(file, keys, partial(_check_row, config, source))


def _check_row(config: Config, source: PromptSource, row: FileRow) -> None:
    is_assigned = "bundle" in row.value and row.value.get("type") in ASSIGNMENT_TYPES
    if is_assigned and not is_synthesized(source, row.value):
        raise ValueError("is an assignment, which brings its own grader. Remove reward and agent")
    if is_synthesized(source, row.value):
        if not (is_assigned or "answer" in row.value):
            raise ValueError("has no answer, as the tasks that `rollover synth` writes do")
        try:
            msgspec.convert(row.value, SynthesizedRow)
        except msgspec.ValidationError as error:
            raise ValueError(f"is not a task as `rollover synth` writes them ({error})") from error
        return
    problem = _check_problem(config, source, row.value)
    rewards = rewards_for(source, problem)
    is_ambiguous = row.is_comma_decimal and re.fullmatch(r"-?[\d.]+,\d+", str(problem.answer))
    if is_ambiguous and {"math", "number"} & set(rewards):
        raise ValueError(
            f"has the answer {problem.answer}, which may have a decimal comma. Write a decimal "
            "point, or a space after each comma of a list"
        )


def _check_problem(config: Config, source: PromptSource, row: dict[str, Any]) -> Problem:
    problem, harnesses = problem_of(row, source), config.harnesses_of(source)
    for key in ("tools_kwargs", "extra_info.tools_kwargs"):
        is_unused = not (isinstance(source, AgentSource) or any(e.own_tools for e in harnesses))
        if is_unused and isinstance(value := lookup(row, key), dict) and any(value.values()):
            raise ValueError(
                f"has {key}, which no tool would be given. Name its tools in harnesses.tools, or "
                "remove that key"
            )
    uses_sandbox = problem.harbor or problem.tests or any(e.has_workspace for e in harnesses)
    if problem.image and uses_sandbox and (flaw := image_flaw(problem.image, config.sandbox)):
        raise ValueError(flaw)
    for name in (each for each in rewards_for(source, problem) if not is_code(each)):
        if flaw := built_in_reward(name).flaw(config, source, problem):
            raise ValueError(f"{flaw} ({keys_text(row)})")
    if problem.deliverables and not config.has_workspace(source):
        raise ValueError(
            "has deliverables, which the model cannot write. Give each of its harnesses a "
            'tool such as "bash"'
        )
    return problem
