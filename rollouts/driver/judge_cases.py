"""Builds a judge's input for a group from the store, so that a resumed run builds the same."""

from rollouts.config.effort import Budgets
from rollouts.config.schema import Config
from rollouts.config.sources.files import PromptSource
from rollouts.rewards.judge.tournament import Candidate, Case
from rollouts.scheduler.commands import JudgeGroup
from rollouts.store.tables import View
from rollouts.tasks.rows import problem_in
from rollouts.types.pieces import Sampled, Stepped


def case_of(view: View, config: Config, command: JudgeGroup) -> Case:
    group = view.group(command.group)
    source, limit = config.tasks[group.source], None
    if isinstance(source, PromptSource) and source.sigma:
        limit = view.meta("budgets", Budgets).times(source.sigma, source, group.task.row)

    def candidate(number: int) -> Candidate:
        pieces = view.pieces(number)
        tokens = sum(len(each.token_ids) for each in pieces if isinstance(each, Sampled))
        last = next(each for each in reversed(pieces) if isinstance(each, Stepped))
        return Candidate(f"t{number}", last.exhibit, limit is not None and tokens > limit)

    problem = problem_in(source, group.task)
    assert problem, "only a file's prompts are judged"
    task = "\n\n".join(f"{each.role}: {each.content}" for each in problem.messages)
    return Case(task, list(map(candidate, command.members)))
