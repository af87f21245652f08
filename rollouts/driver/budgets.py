"""Estimates each task's b0 from a run that `rollover collect` made with the cold-start model."""

from collections import defaultdict
from pathlib import Path
from statistics import median

from rollouts.base.errors import InputError
from rollouts.config.effort import Budgets, DomainBudgets, task_key
from rollouts.config.schema import Config
from rollouts.store.reader import read_run
from rollouts.store.records import RunState
from rollouts.store.run_dir import RunDir
from rollouts.store.trajectories import read_trajectories


def estimate_budgets(config: Config) -> Budgets | None:
    if not (folder := config.effort.budgets):
        return None
    try:
        thinking = {e.domain for e in config.tasks if e.budget_counts == "thinking"}
        lengths = _lengths(Path(folder), thinking)
    except InputError as error:
        raise InputError(f"effort.budgets: {error}") from error
    budgets = {}
    for number, source in enumerate(config.tasks):
        if source.needs_budgets and source.domain not in lengths:
            raise InputError(
                f"tasks[{number}]: {folder} has no trajectory of its domain, {source.domain!r}. "
                f"Set its domain to one of these: {', '.join(lengths)}."
            )
        if source.needs_budgets:
            if (source.domain in thinking) != (source.budget_counts == "thinking"):
                raise InputError(
                    f"tasks[{number}].budget_counts: give a domain's sources the same."
                )
            if source.domain in thinking and not any(map(any, lengths[source.domain].values())):
                raise InputError(
                    f"tasks[{number}].budget_counts: {folder} has counted no reasoning. Collect "
                    "again with a model that thinks, or remove the key."
                )
            by_task = {task: float(median(each)) for task, each in lengths[source.domain].items()}
            budgets[source.domain] = DomainBudgets(by_task, median(by_task.values()))
    return Budgets(budgets)


def _lengths(folder: Path, thinking: set[str]) -> dict[str, dict[str, list[int]]]:
    """Returns the sampled token counts of the finished trajectories, by domain and task.

    In the domains that `thinking` names, only reasoning counts.
    """
    with read_run(RunDir(folder)) as view:
        config, state = view.config(), view.status().state
    if not config.is_collecting:
        raise InputError(f"{folder}: is a training run. Name one that `rollover collect` made.")
    if state is not RunState.FINISHED:
        raise InputError(f"{folder}: has not finished, so it lacks its longest work. Resume it.")
    domains = {source.name: source.domain for source in config.tasks}
    lengths: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for each in read_trajectories(folder):
        if each.outcome == "collected":
            sampled = len(each.versions) - each.versions.count(None)
            if domains[each.source] in thinking:
                sampled = each.thinking_tokens or 0
            lengths[domains[each.source]][task_key(each.task)].append(sampled)
    return lengths
