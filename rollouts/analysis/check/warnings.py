"""What `check` warns of in a file of tasks: signs that its rewards would not be what was meant."""

import json
import re
from collections.abc import Sequence

from rollouts.agent.env_factory import EnvFactory
from rollouts.agent.gateway.rows import row_for_agent
from rollouts.config.schema import Config
from rollouts.config.sources.files import AgentSource, EnvSource, PromptSource
from rollouts.envs.user.environment import EnvHosts
from rollouts.envs.user.seed_check import seed_problem
from rollouts.rewards.by_tests import HiddenTests
from rollouts.rewards.grader import rewards_for
from rollouts.rewards.requirements import imports_of
from rollouts.sandbox.workspace import Workspace
from rollouts.tasks.problems import keys_text
from rollouts.tasks.rows import problem_in
from rollouts.types.problems import CommandTests
from rollouts.types.tasks import Task

_STARTED = re.compile(r"""subprocess\.\w+\(\s*\[?["']([\w.+-]+)""")
FIRST_TESTED = 5
MOST_TESTED = 25
"""After the first tasks, only one with a command or an import that none of those had."""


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
        *_unanswered(source, tasks),
        *_hidden(source, tasks),
        *await _untestable(factory, HiddenTests(config, source), tasks),
    ]


def _unanswered(source: PromptSource, tasks: Sequence[Task]) -> list[str]:
    """Only a user's function may do without an answer, and a mistyped key looks the same."""
    problems = ((each, problem_in(source, each)) for each in tasks if source.functions)
    lacking = [task for task, problem in problems if problem and problem.answer is None]
    return [
        f"no answer was found in {len(lacking):,} of {len(tasks):,} rows, such as {first.id} "
        f"({keys_text(json.loads(first.row))}). If the reward needs one, check answer_key."
        for first in lacking[:1]
    ]


def _hidden(source: PromptSource, tasks: Sequence[Task]) -> list[str]:
    """A function may find its answer under any key, so its user is shown what is left."""
    if not (isinstance(source, AgentSource) and source.functions) or source.grades_itself:
        return []
    rows = [json.loads(row_for_agent(each.row, source)) for each in tasks[:1]]
    return [
        f"the agent can read the rest of its row ({keys_text(row)}). If one of those holds the "
        "answer, name it in answer_key."
        for row in rows
    ]


async def _untestable(factory: EnvFactory, reward: HiddenTests, tasks: Sequence[Task]) -> list[str]:
    source, warnings, seen, tested = reward.source, [], set[str](), 0
    for task in (each for each in tasks if "test" in each.row.lower()):
        problem = problem_in(source, task)
        if not (problem and problem.tests and "tests" in rewards_for(source, problem)):
            continue
        command = (
            problem.tests.command.split()[:1] if isinstance(problem.tests, CommandTests) else []
        )
        needs = {
            *imports_of(problem.tests),
            *command,
            *_STARTED.findall(getattr(problem.tests, "source", "")),
        }
        if tested >= FIRST_TESTED and needs <= seen:
            continue
        seen, tested = seen | needs, tested + 1
        workspace = Workspace(factory.sandboxes, "check", {})
        lacks, verdict = await reward.try_untouched(problem, workspace)
        warnings += [f"{task.id}: {each}." for each in lacks]
        if verdict.has_timed_out:
            warnings.append(f"{task.id}: with nothing done, its tests {verdict.ending}.")
        if tested == MOST_TESTED:
            break
    return warnings
