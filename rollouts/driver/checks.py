"""Checks that a config's code loads and its programs are here, with no Ray and no model."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from rollouts.agent.env_factory import EnvFactory
from rollouts.agent.protocol import EpisodeSpec
from rollouts.agent.tools.harness_tools import HarnessTools
from rollouts.base.errors import InputError
from rollouts.base.tether import search_path
from rollouts.config.advantage import load_estimator
from rollouts.config.schema import Config, TrainConfig
from rollouts.config.sources.common import SeededSource, SourceConfig
from rollouts.config.sources.files import AgentSource, EnvSource, PromptSource
from rollouts.config.values import is_code
from rollouts.envs.assignments.catalog import missing_requirement
from rollouts.envs.user.environment import EnvHosts
from rollouts.sandbox.bubblewrap import sandbox_problem
from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.protocol import SandboxError
from rollouts.sandbox.providers import provider_problem
from rollouts.tasks.loading import TaskFiles
from rollouts.tasks.rows import problem_in, seeded_task
from rollouts.types.tasks import EnvError


async def check_code(
    config: Config, where: str = "", files: TaskFiles | None = None
) -> tuple[int, ...]:
    """Checks that users' classes, functions and programs load, and have what they need.

    Returns those of the sources in `files` whose reward functions compare siblings.
    """
    factory, by_group = EnvFactory(config, None, ""), []
    try:
        for number, source in enumerate(config.tasks):
            key = f"tasks[{number}]"
            if isinstance(source, EnvSource):
                with as_input_error(f"{key}.env{where}"):
                    await EnvHosts(source.env, config.env.timeout_s).check()
            elif isinstance(source, SeededSource):
                with as_input_error(f"{key}{where}"):
                    spec = EpisodeSpec(source=number, task=seeded_task(config, number, 0))
                    await _open_once(factory, spec)
            elif isinstance(source, PromptSource):
                with as_input_error(f"{key}.reward{where}"):
                    await (functions := factory.graders[number].functions).check()
                    for task in files[number][:1] if files and source.functions else ():
                        problem = problem_in(source, task)
                        if problem and await functions.compare_siblings(
                            task.row, problem, config.schedule.group_size
                        ):
                            by_group.append(number)
            if isinstance(source, AgentSource):
                with as_input_error(f"{key}{where}"):
                    _check_program(source)
        for number, harness in enumerate(config.harnesses):
            with as_input_error(f"harnesses[{number}]{'.tools' * (not harness.mcp)}{where}"):
                await factory.harness_tools[harness.name].offered()
                await _try_tool_classes(factory.harness_tools[harness.name], config, files or {})
                if harness.has_workspace and (lack := provider_problem(config.sandbox)):
                    raise SandboxError(lack.removesuffix("."))
    finally:
        await factory.close()
    return tuple(by_group)


def check_training_code(train: TrainConfig) -> None:
    """Tries a user's advantage and loss, and finds PEFT. Only a user's loss imports torch."""
    load_estimator(train.advantage)
    if train.kind == "embedded" and is_code(train.loss):
        from rollouts.trainer.user_loss import load_loss

        load_loss(train.loss)
    if train.kind == "embedded" and train.lora_rank and not find_spec("peft"):
        raise InputError("train.lora_rank needs PEFT. Install it: pip install 'rollover[lora]'.")


def standing_notices(source: SourceConfig, has_group_reward: bool) -> list[str]:
    """Returns the warnings that follow from a source's settings, whatever its tasks are."""
    agent = source if isinstance(source, AgentSource) else None
    notices = {
        "its reward compares siblings, so each group is held and graded whole": has_group_reward,
        "its agent grades itself, so it gets the whole row and the reward file. It must keep both "
        "from its model": type(agent) is AgentSource and agent.grades_itself,
        "its agent is not confined, so its model's commands can reach the answers, and all else "
        "that you can": agent and not agent.confined,
    }
    return [text for text, holds in notices.items() if holds]


async def check_needs(config: Config, needs: Mapping[str, int], where: str = "") -> None:
    """Checks that assignments can be graded on this machine."""
    grading = GradingSandboxes(config, "check")
    try:
        for kind, number in needs.items():
            with as_input_error(f"tasks[{number}]{where}"):
                if problem := await missing_requirement(kind, config.sandbox, grading):
                    raise SandboxError(problem)
    finally:
        await grading.close()


async def _open_once(factory: EnvFactory, spec: EpisodeSpec) -> None:
    env = factory.harness_env(spec)
    try:
        await env.open(0)
    finally:
        await env.close(is_over=True)


async def _try_tool_classes(tools: HarnessTools, config: Config, files: TaskFiles) -> None:
    """Makes each for the first task of every file that it will meet."""
    for number, tasks in files.items():
        if tools.harness in config.harnesses_of(config.tasks[number]):
            for instance in tools.instances(tasks[0].row).values():
                try:
                    await instance.reset(0)
                finally:
                    await instance.close()


def _check_program(source: AgentSource) -> None:
    if not shutil.which(source.command[0], path=search_path()):
        raise EnvError(f"agent: there is no program {source.command[0]}. Check its name")
    for script in source.scripts:
        if not Path(script).is_file():
            raise EnvError(f"agent: there is no file {script}. Check the path")
    if source.confined and (problem := sandbox_problem()):
        raise EnvError(
            f"agent: it cannot be confined: {problem} To do without, set confined = false"
        )


@contextmanager
def as_input_error(key: str) -> Iterator[None]:
    try:
        yield
    except (EnvError, SandboxError) as error:
        raise InputError(f"{key}: {error}.") from error
