"""The warnings of `rollover check`: signs that a source's rewards are not what the user meant."""

import json
from collections.abc import Sequence
from itertools import chain

from rollouts.agent.env_factory import EnvFactory
from rollouts.agent.gateway.rows import row_for_agent
from rollouts.base.row_keys import plain_key
from rollouts.config.schema import Config
from rollouts.config.sources.files import AgentSource, EnvSource, PromptSource
from rollouts.envs.user.environment import EnvHosts
from rollouts.envs.user.seed_check import seed_problem
from rollouts.rewards.by_tests import HiddenTests
from rollouts.rewards.grader import rewards_for
from rollouts.rewards.requirements import MissingDependency, dependencies_of
from rollouts.sandbox.workspace import Workspace
from rollouts.tasks.problems import PROMPT_KEYS, keys_text
from rollouts.tasks.rows import problem_in
from rollouts.types.tasks import Task

FIRST_TESTED = 5
MOST_TESTED = 25
"""Past `FIRST_TESTED`, a task is tested only if it needs a new command or import, up to this."""


async def source_warnings(
    factory: EnvFactory, config: Config, number: int, tasks: Sequence[Task]
) -> list[str]:
    source = config.tasks[number]
    if isinstance(source, EnvSource):
        hosts = EnvHosts(source.env, config.env.timeout_s)
        problems = [await seed_problem(hosts, each.row) for each in tasks[:1]]
        return list(filter(None, problems))
    if not isinstance(source, PromptSource):
        return []
    return [
        *_answer_warnings(source, tasks),
        *_visible_key_warnings(source, tasks),
        *await _test_warnings(factory, HiddenTests(config, source, factory.hosts), tasks),
    ]


def _answer_warnings(source: PromptSource, tasks: Sequence[Task]) -> list[str]:
    """Warns of rows with no answer. A user's function may need none, or the key may be mistyped."""
    problems = ((each, problem_in(source, each)) for each in tasks if source.functions)
    lacking = [task for task, problem in problems if problem and problem.answer is None]
    return [
        f"no answer was found in {len(lacking):,} of {len(tasks):,} rows, such as {first.id} "
        f"({keys_text(json.loads(first.row))}). If the reward needs one, check answer_key."
        for first in lacking[:1]
    ]


def _visible_key_warnings(source: PromptSource, tasks: Sequence[Task]) -> list[str]:
    """Warns of the row's keys that the agent can read, as any of them might hold the answer."""
    if not (tasks and isinstance(source, AgentSource) and source.confined) or source.grades_itself:
        return []
    row = json.loads(row_for_agent(tasks[0].row, source))
    usual = {
        plain_key(each) for each in ("id", "files", source.prompt_key or "", *chain(*PROMPT_KEYS))
    }
    others = [key for key in row if plain_key(key) not in usual and not source.agent_keys]
    warning = (
        f"the agent can read these keys of its row: {', '.join(others)}. If one gives the answer "
        "away, name those that it may read in agent_keys."
    )
    return [warning] * bool(others)


async def _test_warnings(
    factory: EnvFactory, reward: HiddenTests, tasks: Sequence[Task]
) -> list[str]:
    source, warnings, seen, tested = reward.source, [], set[MissingDependency](), 0
    for task in (each for each in tasks if "test" in each.row.lower()):
        problem = problem_in(source, task)
        if not (problem and problem.tests and "tests" in rewards_for(source, problem)):
            continue
        needs = dependencies_of(problem.tests)
        if tested >= FIRST_TESTED and needs <= seen:
            continue
        seen, tested = seen | needs, tested + 1
        workspace = Workspace(factory.sandboxes, "check", {}, image=problem.image)
        missing, result = await reward.try_untouched(problem, workspace)
        warnings += [f"{task.id}: {each}." for each in missing]
        if result.has_timed_out:
            warnings.append(f"{task.id}: with nothing done, its tests {result.ending}.")
        if result.has_passed and (isinstance(source, AgentSource) or tested > FIRST_TESTED):
            warnings.append(f"{task.id}: its tests pass when nothing has been done.")
        if tested == MOST_TESTED:
            break
    return warnings
