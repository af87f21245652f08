import sys
from contextlib import closing

import pytest

from rollouts.base.errors import InputError
from rollouts.config.schema import Config, MetricsConfig, TrainConfig
from rollouts.driver.metrics.boards import MetricsLoggers, check_metrics
from rollouts.driver.metrics.scalars import update_scalars
from rollouts.store.records import UpdateRecord
from rollouts.store.run_dir import RunDir
from rollouts.types.examples import StepMetrics
from tests.driver.metrics.boards import in_tensorboard


def write(folder, version, **settings):
    warnings = []
    with closing(MetricsLoggers(warnings.append)) as boards:
        boards.open(Config(metrics=MetricsConfig(**settings)), RunDir(folder), "id")
        boards.write(version, {"update/reward": version / 2})
    return warnings


def test_a_resumed_run_goes_on_with_the_same_curve(tmp_path):
    assert write(tmp_path, 1) == write(tmp_path, 2) == write(tmp_path, 3, tensorboard=False) == []
    assert in_tensorboard(tmp_path) == {"update/reward": {1: 0.5, 2: 1.0}}


def test_a_board_that_cannot_be_written_is_given_up_with_one_warning(tmp_path):
    (tmp_path / "tensorboard").touch()
    [warning] = write(tmp_path, 1)
    assert warning.startswith("TensorBoard gets no more metrics")


def test_what_a_trainer_did_not_report_or_is_not_finite_is_left_out():
    update = UpdateRecord(
        **dict.fromkeys(["version", "mean_reward", "elapsed_s", "train_s", "timely_tokens"], 1),
        trajectories=(0, 1),
        sampled_tokens=4,
        metrics=StepMetrics(loss_tokens=3, grad_norm=float("nan")),
        train=TrainConfig(),
    )
    scalars = update_scalars(update)
    assert (scalars["update/mean_length"], scalars["update/timely_share"]) == (2, 0.25)
    assert not {"update/loss", "update/grad_norm"} & scalars.keys()


@pytest.mark.parametrize(
    ("module", "setting", "fix"),
    [
        ("wandb", {"wandb_project": "a"}, "pip install wandb"),
        ("opencensus", {"prometheus_port": 9000}, r"ray\[default\]"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, module, setting, fix):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=fix):
        check_metrics(MetricsConfig(**setting))
