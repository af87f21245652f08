"""Finds the faults in a config's tasks and code, with no Ray and no model."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from rollouts.agent.env_factory import EnvFactory
from rollouts.agent.protocol import AgentEnv, EpisodeSpec
from rollouts.analysis.check.warnings import source_warnings
from rollouts.base.errors import InputError
from rollouts.base.terminal import quoted
from rollouts.config.schema import Config
from rollouts.config.sources.common import SeededSource
from rollouts.config.sources.files import AgentSource, PromptSource
from rollouts.driver.checks import (
    as_input_error,
    check_code,
    check_needs,
    check_training_code,
    standing_notices,
)
from rollouts.models.files import check_local_models
from rollouts.rewards.requirements import MissingDependencyError
from rollouts.tasks.bundles import bundles_beside
from rollouts.tasks.loading import TaskFiles, keep_bundles, needs_of, read_task_files
from rollouts.tasks.problems import keys_text
from rollouts.tasks.rows import bundle_of, problem_in, seeded_task
from rollouts.types.actions import Action
from rollouts.types.tasks import EnvError, Task

SAMPLE_TASKS = 5
ANY_REPLY = "I do not know."


class SampleTask(Struct):
    id: str
    source: str
    messages: list[dict[str, Any]]
    answer: Any = None
    reference_reward: float | None = None
    """The reward for a reply that gives the row's own answer."""
    reference_reply: str | None = None
    """The first phrasing of that answer that earns a reward, or else the first one tried."""
    empty_reward: float | None = None
    """The reward for doing nothing, if tests grade the task."""


class SourceCheck(Struct):
    name: str
    tasks: int | None
    """The number of tasks, or None if they are generated during the run."""
    sample: list[SampleTask]
    notices: list[str]


class Samples(NamedTuple):
    tasks: list[tuple[Task, bytes]]
    """Pairs of a task and its bundle."""
    notices: list[str]


class Check(Struct, omit_defaults=True):
    tasks: int
    sample: list[SampleTask]
    sources: list[SourceCheck]
    episodes: list[Any] = []
    """A `replies.Played` for each line of the file of replies."""


def check(
    config: Config, generated: Mapping[int, Samples] | None = None, replies: Path | None = None
) -> Check:
    """Checks the config, grades the first tasks' own answers, and plays `replies` if given."""
    check_local_models(config, weights=not replies)
    files = read_task_files(config)
    keep_bundles(config, files, None)
    check_training_code(config.train)
    by_group = asyncio.run(check_code(config, files=files))

    async def sources() -> list[SourceCheck]:
        await check_needs(config, needs_of(config, files))
        factory, checked = EnvFactory(config, None, "check"), []
        try:
            for number, source in enumerate(config.tasks):
                tasks, notices = (generated or {}).get(number) or _first(config, number, files)
                is_grouped = number in by_group
                sample = [
                    await _sample(factory, config, number, *each, is_grouped) for each in tasks
                ]
                rows = files.get(number, [])
                count = len(rows) or None
                with as_input_error(f"tasks[{number}]"):
                    found = await source_warnings(factory, config, number, rows)
                notices = [
                    *notices,
                    *found,
                    *(f"{e}." for e in standing_notices(source, is_grouped)),
                ]
                checked.append(SourceCheck(source.name, count, sample, notices))
        finally:
            await factory.close()
        return checked

    checked = asyncio.run(sources())
    sample = [task for each in checked for task in each.sample][:SAMPLE_TASKS]
    episodes = _play(config, replies, files, generated or {}, 0 in by_group) if replies else []
    return Check(sum(map(len, files.values())), sample, checked, episodes)


def _play(
    config: Config,
    replies: Path,
    files: TaskFiles,
    generated: Mapping[int, Samples],
    has_group_reward: bool,
) -> list[Any]:
    from rollouts.analysis.check.replies import (  # late, as it imports transformers
        play_scripts,
        read_scripts,
    )

    scripts = read_scripts(replies)
    count = 1 + max((each.row for each in scripts), default=0)
    tasks = (generated.get(0) or _first(config, 0, files, count)).tasks if config.tasks else []
    for script in (each for each in scripts if each.row >= len(tasks)):
        raise InputError(
            f"{script.place}: tasks[0] has no row {script.row}: it has {len(tasks):,}, counted "
            "from 0. Name one of those, or write the tasks to a file with `rollover synth`."
        )
    return asyncio.run(
        play_scripts(config, [(each, *tasks[each.row]) for each in scripts], has_group_reward)
    )


def _first(config: Config, number: int, files: TaskFiles, count: int = SAMPLE_TASKS) -> Samples:
    source = config.tasks[number]
    made = (seeded_task(config, number, n) for n in range(count * isinstance(source, SeededSource)))
    tasks, folder = (
        islice(files.get(number, made), count),
        Path(config.task_files.get(number, "none")),
    )
    return Samples([(e, bundle_of(source, e, bundles_beside(folder)).data) for e in tasks], [])


async def _sample(
    factory: EnvFactory, config: Config, number: int, task: Task, bundle: bytes, is_grouped: bool
) -> SampleTask:
    with as_input_error(f"tasks[{number}], on task {task.id}"):
        return await _open_and_grade(factory, config, number, task, bundle, is_grouped)


async def _open_and_grade(
    factory: EnvFactory,
    config: Config,
    number: int,
    task: Task,
    bundle: bytes,
    is_grouped: bool = False,
) -> SampleTask:
    """Opens and grades a task without a harness. Outside agents and group rewards are not run."""
    source = config.tasks[number]
    problem = problem_in(source, task)
    if problem and (isinstance(source, AgentSource) or is_grouped):
        return SampleTask(
            task.id, source.name, [e.as_dict() for e in problem.messages], problem.answer
        )
    env = factory.harness_env(EpisodeSpec(source=number, task=task, bundle=bundle))
    try:
        messages = [each.as_dict() for each in (await env.open(0)).messages]
        answer = problem.answer if problem else json.loads(task.row).get("answer")
        sampled = SampleTask(task.id, source.name, messages, answer)
        has_functions = isinstance(source, PromptSource) and source.functions
        if problem and (replies := problem.reference_replies()):
            sampled.reference_reply, sampled.reference_reward = await _first_rewarded(env, replies)
        elif problem and has_functions:
            lack = f". No answer was found in the row ({keys_text(json.loads(task.row))})"
            await _reward(env, ANY_REPLY, lack * (problem.answer is None))
        if problem and (problem.tests or problem.harbor) and not has_functions:
            sampled.empty_reward = await _reward(env, "")
        return sampled
    finally:
        await env.close(is_over=True)


async def _first_rewarded(env: AgentEnv, replies: Sequence[str]) -> tuple[str, float | None]:
    """Returns the first reply that earns a reward, or else the first reply, with its reward."""
    rewards = []
    for reply in replies:
        rewards.append(reward := await _reward(env, reply))
        if reward is None or reward > 0:
            return reply, reward
    return replies[0], rewards[0]


async def _reward(env: AgentEnv, reply: str, hint: str = "") -> float | None:
    try:
        await env.step(Action(reply))
        return (await env.grade()).reward
    except MissingDependencyError:  # `source_warnings` reports it
        return None
    except EnvError as error:
        raise EnvError(f"{error}, for the reply {quoted(reply)}{hint}") from error
