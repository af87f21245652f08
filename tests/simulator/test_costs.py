"""The simulated clock, against sums worked out by hand."""

import numpy as np
import pytest

from rollouts.base.errors import InputError
from rollouts.simulator.costs import Costs
from rollouts.simulator.data_path import Links, data_path_costs
from rollouts.simulator.policies import simulate
from rollouts.simulator.recorded import _member, fit
from rollouts.simulator.setup import load_scenario
from rollouts.simulator.workload import WorkloadTurn
from tests.simulator.workloads import episode, write

FREE = {key: 0 for key in Costs.__struct_fields__ if key.endswith("_s")} | {"report_s": 5}


@pytest.fixture
def run(tmp_path):
    """Two siblings on one engine, each 10 tokens, a wait of 3 s, 50 observed and 20 more."""

    def run(*settings, **costs):
        siblings = 2 * [episode("a", (10, 50, 3.0), (20, 0, 0.0))]
        fixed = ["updates=1", "engine.count=1", "schedule.groups_per_update=1", *settings]
        fixed += [f"costs.{key}={value}" for key, value in (FREE | {"step_s": 1} | costs).items()]
        return simulate(load_scenario(write(tmp_path / "w", siblings), None, fixed), "sync")

    return run


@pytest.mark.parametrize(
    ("cost", "count"),
    [
        ("step_sequence_s", 2 * 30),
        ("step_context_s", 2 * (10 * 105 + 20 * 170)),
        ("prefill_token_s", 100 + 2 * 50),
        ("prefill_pair_s", 100 * 50 + 2 * 50 * 135),
        ("train_s", 1),
        ("batch_token_s", 2 * 180),
        ("publish_s", 1),
        ("stage_s", 1),
        ("snapshot_s", 1),
        ("train_token_s", 100 + 2 * 80),
        ("train_pair_s", 100 * 50 + 2 * 80 * 140),
    ],
)
def test_each_cost_is_paid_for_its_work_and_siblings_share_their_prompt(run, cost, count):
    assert run(**{cost: 0.5}).elapsed_s == pytest.approx(30 + 3 + 0.5 * count)


def test_every_update_but_the_last_is_loaded(run):
    assert run("updates=3", load_s=7).elapsed_s == pytest.approx(3 * 33 + 2 * 7)


def test_a_checkpoint_that_would_take_over_a_twentieth_of_the_run_is_not_begun(run):
    took_s = [run(snapshot_s=7, checkpoint_s=each).elapsed_s for each in (1, 2)]
    assert took_s == [33 + 7, 33]


@pytest.mark.parametrize(
    ("trainer_gpus", "all_gpus", "publish_s", "stage_s"),
    [(1, 1, 1.0, 0), (8, 16, 1.0, 2.0), (16, 16, 15 / 8, 0), (16, 24, 15 / 8, 2.0)],
)
def test_a_version_crosses_the_network_once_for_nodes_with_ranks_and_again_for_the_others(
    trainer_gpus, all_gpus, publish_s, stage_s
):
    costs = data_path_costs(25e9, 32, 50e9, Links(50e9, 25e9, 2e9, 8), trainer_gpus, all_gpus)
    assert (costs["publish_s"], costs["stage_s"]) == pytest.approx((publish_s, stage_s))
    assert costs["checkpoint_s"] == 150


@pytest.mark.parametrize(("gpus", "snapshot_s"), [(1, 2), (16, 2), (64, 1 - 1 / 64 + 1 / 16)])
def test_the_nodes_that_write_a_checkpoint_s_layers_receive_them_at_once(gpus, snapshot_s):
    costs = data_path_costs(25e9, 32, 50e9, Links(50e9, 25e9, 2e9, 8), gpus, gpus)
    assert costs["snapshot_s"] == pytest.approx(snapshot_s)


def test_a_full_batch_makes_a_turn_wait(run):
    assert run("engine.max_batch=1").elapsed_s == pytest.approx(60)


def test_kv_that_does_not_fit_is_moved_or_else_computed_again(run):
    def seconds(**costs):
        return run("schedule.group_size=4", device_tokens=185, **costs).elapsed_s

    assert run(device_tokens=255).preemptions > run(device_tokens=300).preemptions == 0
    assert seconds(host_token_s=1) > seconds()
    assert seconds(host_tokens=0, disk_token_s=1) > seconds(disk_token_s=1) == seconds()
    assert seconds(host_tokens=0, disk_tokens=0, prefill_token_s=1) > seconds(prefill_token_s=1)


def test_a_fit_finds_the_costs_behind_some_times_and_none_below_zero():
    work = np.random.default_rng(0).uniform(1, 2, size=(3, 50)) * [[1], [1e3], [1e7]]
    exact = np.vstack([work, [0.5, 0, 2e-8] @ work])
    assert fit(exact @ exact.T) == pytest.approx([0.5, 0, 2e-8])
    falling = np.vstack([work, [5, -1e-4, 0] @ work])
    assert min(fit(falling @ falling.T)) == 0


def test_a_recorded_summary_waits_for_nothing_and_a_rewritten_context_is_no_observation():
    versions = [None] * 5 + [0] * 2 + [None] * 3 + [0] * 4 + [None] * 9 + [0]
    row = {"trajectory_id": "t0", "group_id": "g0", "source": "", "stop_reason": "terminated"}
    row |= {"versions": versions, "wait_seconds": [0, 7, 8], "turn_order": [0, 1, 2]}
    episode = _member(row | {"segment_starts": [0, 14], "summary_starts": [10]}).episode
    assert episode.turns == (WorkloadTurn(2, 3, 7), WorkloadTurn(4, 0, 0), WorkloadTurn(1, 0, 8))
    with pytest.raises(InputError, match="t0 has branches that ran at once"):
        _member(row | {"turn_order": [0, 2, 1]})
