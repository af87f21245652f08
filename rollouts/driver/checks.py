"""Checks that a config's code loads and its programs are here, with no Ray and no model."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rollouts.agent.env_factory import EnvFactory
from rollouts.agent.protocol import EpisodeSpec
from rollouts.base.errors import InputError
from rollouts.base.tether import search_path
from rollouts.config.schema import Config, SourceConfig
from rollouts.envs.assignments.catalog import need_of
from rollouts.envs.user.environment import EnvHosts
from rollouts.sandbox.bubblewrap import sandbox_problem
from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.protocol import SandboxError
from rollouts.sandbox.providers import provider_problem
from rollouts.tasks.loading import TaskFiles
from rollouts.tasks.rows import gym_task, problem_in
from rollouts.types.tasks import EnvError


async def check_code(
    config: Config, where: str = "", files: TaskFiles | None = None
) -> tuple[int, ...]:
    """That users' classes, functions and programs load, and that what they need is here.

    Returns those of the sources in `files` whose reward functions compare siblings.
    """
    factory, by_group = EnvFactory(config, None, ""), []
    try:
        for number, source in enumerate(config.tasks):
            with blaming(f"tasks[{number}].env{where}"):
                if source.env:
                    await EnvHosts(source.env, config.env.timeout_s).check()
            with blaming(f"tasks[{number}].reward{where}"):
                await (functions := factory.graders[number].functions).check()
                for task in files[number][:1] if files and source.functions else ():
                    problem = problem_in(source, task)
                    if problem and await functions.compare_siblings(task.row, problem):
                        by_group.append(number)
            with blaming(f"tasks[{number}]{where}"):
                if source.gym:
                    await _open_once(
                        factory, EpisodeSpec(source=number, task=gym_task(config, number, 0))
                    )
                if source.agent:
                    _check_program(source)
        for number, harness in enumerate(config.harnesses):
            with blaming(f"harnesses[{number}].tools{where}"):
                await factory.harness_tools[harness.name].schemas()
                if harness.has_workspace and (lack := provider_problem(config.sandbox)):
                    raise SandboxError(lack.removesuffix("."))
    finally:
        await factory.close()
    return tuple(by_group)


def standing_notices(source: SourceConfig, has_group_reward: bool) -> list[str]:
    """What a user must know of a source, whatever its tasks are."""
    notices = {
        "its reward compares siblings, so each group is held and graded whole": has_group_reward,
        "its agent grades itself, so it gets the whole row and the reward file. It must keep both "
        "from its model": "agent" in source.rewards,
        "its agent is not confined, so its model's commands can reach the answers, and all else "
        "that you can": not source.confined,
    }
    return [text for text, holds in notices.items() if holds]


async def check_needs(config: Config, needs: Mapping[str, int], where: str = "") -> None:
    """That assignments can be graded on this machine."""
    grading = GradingSandboxes(config, "check")
    try:
        for kind, number in needs.items():
            with blaming(f"tasks[{number}]{where}"):
                if problem := await need_of(kind, config.sandbox, grading):
                    raise SandboxError(problem)
    finally:
        await grading.close()


async def _open_once(factory: EnvFactory, spec: EpisodeSpec) -> None:
    env = factory.env(spec)
    try:
        await env.open(0)
    finally:
        await env.close(is_over=True)


def _check_program(source: SourceConfig) -> None:
    if not shutil.which(source.agent[0], path=search_path()):
        raise EnvError(f"agent: there is no program {source.agent[0]}. Check its name")
    for script in source.agent_scripts:
        if not Path(script).is_file():
            raise EnvError(f"agent: there is no file {script}. Check the path")
    if source.confined and (problem := sandbox_problem()):
        raise EnvError(
            f"agent: it cannot be confined: {problem} To do without, set confined = false"
        )


@contextmanager
def blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (EnvError, SandboxError) as error:
        raise InputError(f"{key}: {error}.") from error
