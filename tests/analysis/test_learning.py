"""What a run says of its rewards, and of whether it learns what its user meant."""

import json

import pytest

from rollouts.analysis.status import status_json, status_text
from rollouts.runs import read_trajectories
from rollouts.store.run_dir import RunDir
from rollouts.types.pieces import CallRecord, Stepped
from tests.store.feeding import Feeder, new_store


def test_every_finished_trajectory_is_in_the_curve_and_in_the_mean(tmp_path):
    with new_store(tmp_path) as store:
        feeder = Feeder(store)
        for trajectory, reward in enumerate([0, 0, 0, 0, 0, 0, 0, 1, 1, 0]):
            feeder.finish(trajectory, float(reward))
    status = json.loads(status_json(RunDir(tmp_path)))
    assert [each["mean_reward"] for each in status["history"]] == [0.125, 0.5]
    assert (status["mean_reward"], status["stop_reasons"]) == (
        pytest.approx(0.2),
        {"terminated": 10},
    )
    assert status["learning"] == []
    assert not (tmp_path / "journal/data.mdb").stat().st_mode & 0o077


@pytest.mark.parametrize(
    ("turn", "sentence"),
    [
        ({"is_cut": True}, "50% of the turns were cut by a limit"),
        ({"calls": (CallRecord("look", True),)}, "all 20 calls of the tool look failed"),
        ({"states_answer": False}, "no reply to source has stated an answer"),
    ],
)
def test_status_says_what_is_probably_wrong(tmp_path, turn, sentence):
    with new_store(tmp_path) as store:
        feeder = Feeder(store)
        feeder.sample(0)
        for number in range(20):
            assert sentence not in status_text(RunDir(tmp_path)) or number > 9
            feeder.add(0, Stepped("", "Error: no", 0.0, (), **{"is_cut": False} | turn))
            feeder.add(0, Stepped("", "", 0.0, (), is_cut=False))
    assert sentence in status_text(RunDir(tmp_path))
    status, row = json.loads(status_json(RunDir(tmp_path))), next(read_trajectories(tmp_path))
    assert status["cut_turns"] == row.cut_turns == 20 * ("is_cut" in turn)
    assert status["tool_errors"] == 20 * ("calls" in turn) and len(status["learning"]) == 1


def test_status_says_when_a_source_s_rewards_never_vary(tmp_path):
    with new_store(tmp_path) as store:
        feeder = Feeder(store)
        for trajectory in range(40):
            assert "teaches nothing" not in status_text(RunDir(tmp_path))
            feeder.finish(trajectory, 1.0)
    assert "all 40 rewards of source were 1" in status_text(RunDir(tmp_path))
