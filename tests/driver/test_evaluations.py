"""An evaluation's figures, and the checkpoints that they keep."""

from statistics import fmean, stdev

import pytest

from rollouts.config.schema import Config, TrainConfig
from rollouts.config.sources.files import PromptSource
from rollouts.driver.evaluations import count_sample, evaluation_of
from rollouts.scheduler.commands import RecordEvaluation
from rollouts.scheduler.config import EvalConfig
from rollouts.store.keeping import prune
from rollouts.store.records import EvaluationRecord, Status
from rollouts.store.run_dir import RunDir


def test_pass_at_k_and_the_mean_have_standard_errors_over_tasks_and_count_failures():
    config = Config(eval=EvalConfig(samples=4), tasks=(PromptSource(file="a", name="a"),))
    tasks, status = [[0, 0, 0, 0], [1, 0, None, 0], [1, 1, 0.5, 0]], Status(updates=1)
    for sample in range(4):
        for group, rewards in enumerate(tasks):
            count_sample(status, config, "a", group, rewards[sample])
    ended = RecordEvaluation(
        version=0, source=0, mean_reward=3.5 / 11, finished=11, failed=1, reason=""
    )
    result, means = evaluation_of(ended, config, status), [0, 0.25, 0.625]
    assert (result.mean_reward, result.standard_error) == pytest.approx(
        (fmean(means), stdev(means) / 3**0.5)
    )
    chances = {1: [0, 0.25, 0.75], 2: [0, 0.5, 1], 4: [0, 1, 1]}
    assert [(e.k, e.rate, e.standard_error) for e in result.pass_at] == [
        pytest.approx((k, fmean(own), stdev(own) / 3**0.5)) for k, own in chances.items()
    ]
    assert not status.signs.evaluating


def test_the_best_version_is_kept_and_so_is_one_whose_evaluation_is_under_way(tmp_path):
    run_dir, train = RunDir(tmp_path), TrainConfig(keep_checkpoints=1, keep_best=True, keep_every=7)
    for version in range(10):
        run_dir.checkpoint(version).mkdir(parents=True)
    scores = [
        EvaluationRecord(version=version, source="a", mean_reward=mean, finished=1, failed=0)
        for version, mean in {0: 0.1, 2: 0.6, 4: 0.6, 6: None}.items()
    ]
    prune(
        run_dir,
        9,
        Config(train=train, eval=EvalConfig(every=2)),
        Status(updates=20, evaluations=scores),
    )
    assert sorted(each.name for each in run_dir.checkpoints.iterdir()) == [
        "v0",
        "v2",
        "v7",
        "v8",
        "v9",
    ]
