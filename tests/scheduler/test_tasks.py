"""The curriculum, and evaluation."""

from collections import Counter

import pytest

from rollouts.scheduler import commands as do
from rollouts.scheduler import events as saw
from rollouts.scheduler.config import CurriculumConfig, EvalConfig, SourceSpec
from tests.scheduler.driving import Run, only


def groups_by_task(curriculum):
    """Task 0 is always solved, task 1 never, and task 2 half of the time."""
    spec = {"sources": (SourceSpec(tasks=3),), "curriculum": curriculum, "updates": 10**6}
    run, tasks = Run(spec=spec), []
    for group in range(300):
        tasks.append([d.index % 3 for d in only(do.DrawTask, run.log) if d.group == group][-1])
        rewards = [(1, 1, 1, 1), (0, 0, 0, 0), (1, 0, 1, 0)][tasks[-1]]
        if only(do.StartUpdate, run.finish(dict(enumerate(rewards, 4 * group)))):
            run.train()
    return Counter(tasks[100:])


def test_a_curriculum_favours_tasks_that_teach_and_gives_up_on_none():
    assert min(groups_by_task(CurriculumConfig()).values()) >= 66
    counts = groups_by_task(CurriculumConfig(enabled=True))
    assert counts[2] > 150 and min(counts[0], counts[1]) > 10


@pytest.mark.parametrize("policy", ["rollover", "k3", "sync"])
def test_evaluation_comes_first_every_so_often_and_last_and_is_never_trained(policy):
    sources = (SourceSpec(), SourceSpec(tasks=2, eval=True))
    spec = {"sources": sources, "eval": EvalConfig(every=2, samples=3), "updates": 3}
    run, done = Run(spec=spec, policy=policy), 0
    while not only(do.EndRun, run.log):
        number = only(do.StartTrajectory, run.log)[done].trajectory
        done += 1
        run.finish({number: float(number % 2)})
        if len(only(do.StartUpdate, run.log)) > run.core.version:
            run.train()
    results = only(do.RecordEvaluation, run.log)
    assert [(each.version, each.finished) for each in results] == [(0, 6), (2, 6), (3, 6)]
    held_out = {draw.group for draw in only(do.DrawTask, run.log) if draw.source == 1}
    evaluated = {s.trajectory for s in only(do.StartTrajectory, run.log) if s.group in held_out}
    trained = {m.trajectory for update in only(do.StartUpdate, run.log) for m in update.members}
    assert len(evaluated) == run.core.ledger.collected == 18
    assert not evaluated & trained


def test_a_failure_in_an_evaluation_is_counted_and_is_no_zero():
    run = Run(spec={"sources": (SourceSpec(), SourceSpec(tasks=2, eval=True))})
    run.tell(saw.AttemptFailed(0, 1, "boom", retryable=False))
    [result] = only(do.RecordEvaluation, run.finish({1: 0.5}))
    assert (result.mean_reward, result.finished, result.failed) == (0.5, 1, 1)


@pytest.mark.parametrize("policy", ["rollover", "sync"])
def test_an_evaluation_holds_up_an_update_only_once_a_batch_is_ready(policy):
    run = Run(spec={"sources": (SourceSpec(), SourceSpec(tasks=2, eval=True))}, policy=policy)
    run.finish({0: 1.0, 2: 1.0, 3: 0.0, 4: 0.0})
    assert not run.core.holding_up_update()
    assert not only(do.StartUpdate, run.finish({5: 0.0}))
    assert [each.id for each in run.core.holding_up_update()] == [1]
    assert only(do.StartUpdate, run.tell(saw.AttemptFailed(1, 1, "late", retryable=False)))
    assert not run.core.holding_up_update()
