"""What the policies and the baselines do over whole simulated runs. No time here is real."""

import tracemalloc
from dataclasses import replace

import pytest
from msgspec import structs

from rollouts.scheduler.config import SourceSpec
from rollouts.simulator.baselines import TUNED
from rollouts.simulator.policies import BASELINES, simulate
from rollouts.simulator.setup import load_scenario
from rollouts.simulator.simulation import Simulation
from rollouts.simulator.workload import Workload, WorkloadEpisode, WorkloadTurn
from tests.simulator.workloads import long_tailed

SMALL = ["schedule.groups_per_update=4", "schedule.release_age=2", "engine.count=2", "updates=30"]


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    path = long_tailed(tmp_path_factory.mktemp("workload") / "episodes.jsonl")
    return lambda *settings: load_scenario(path, None, [*SMALL, *settings])


def fixed(scenario, name, limit):
    return Simulation(scenario, TUNED[name][0](scenario.spec.schedule, limit)).run()


@pytest.mark.parametrize("placement", ["colocated", "disaggregated"])
@pytest.mark.parametrize("name", BASELINES)
def test_each_baseline_keeps_its_own_rule_for_stale_work(scenario, name, placement):
    placed = scenario(f"schedule.placement={placement}")
    result, ours = simulate(placed, name), simulate(placed)
    assert result.updates == 30 and 16 <= result.mean_batch <= 1.1 * ours.mean_batch
    assert (result.dropped_share > 0) == (name in ("verl", "prime-rl", "drop"))
    trained_length = result.trained_tokens_per_s * result.elapsed_s / (30 * result.mean_batch)
    released_length = result.length_bias * placed.workloads[0].mean_tokens
    assert released_length == pytest.approx(trained_length, rel=0.1)
    assert (result.max_trained_age > 2) == (name in ("slime", "areal", "split", "hold"))
    assert (result.goodput < result.trained_tokens_per_s) == (result.max_trained_age > 2)


def test_a_sweep_does_as_well_as_any_concurrency_tried_by_hand(scenario):
    best = simulate(scenario(), "hold")
    assert best.goodput == fixed(scenario(), "hold", best.tuning["concurrency"]).goodput
    assert best.goodput >= max(fixed(scenario(), "hold", n).goodput for n in (8, 16, 32, 64, 128))


def test_rollover_outruns_sync_without_losing_the_long_episodes_as_drop_does(scenario):
    long_run = scenario("updates=300")
    ours, dropping = simulate(long_run), fixed(long_run, "drop", 48)
    assert ours.goodput > 2 * simulate(long_run, "sync").goodput
    assert ours.dropped_share == 0 and ours.length_bias == pytest.approx(1, abs=0.03)
    assert dropping.length_bias < 0.8


@pytest.mark.parametrize("settings", [["engine.max_batch=2"], ["costs.train_s=60"], ["gpu=a100"]])
def test_admission_comes_near_the_best_fixed_concurrency(scenario, settings):
    long_run = scenario("updates=60", "schedule.groups_per_update=16", *settings)
    assert simulate(long_run).goodput > 0.95 * simulate(long_run, "split").goodput


def test_max_staleness_bounds_the_age_of_what_is_trained(scenario):
    assert simulate(scenario()).max_trained_age > 3
    assert simulate(scenario("schedule.max_staleness=3")).max_trained_age == 3


@pytest.mark.parametrize("policy", ["rollover", "k3", "sync"])
def test_a_source_20_times_slower_is_trained_by_its_weight(scenario, policy):
    base = scenario("updates=100")
    sources = (SourceSpec(weight=1), SourceSpec(weight=3))
    workloads = tuple(
        Workload("w", [WorkloadEpisode(0, 100, (WorkloadTurn(50 * slowness, 0, 5.0 * slowness),))])
        for slowness in (20, 1)
    )
    mixed = replace(base, spec=structs.replace(base.spec, sources=sources), workloads=workloads)
    result = simulate(mixed, policy)
    assert result.source_shares == pytest.approx((0.25, 0.75), abs=0.01)
    assert result.dropped_share == 0


def test_memory_levels_off_behind_a_stalled_trainer_and_over_a_long_run(scenario):
    def run(updates):
        stalled = scenario("schedule.placement=disaggregated", "costs.train_s=1e4", updates)
        tracemalloc.start()
        try:
            return simulate(stalled).ledger.pending, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (_, short_peak), (pending, long_peak) = run("updates=20"), run("updates=200")
    assert pending < 4 * 16
    assert long_peak < 1.5 * short_peak


@pytest.mark.parametrize("wait_s", [0.0, 1e9])
def test_unlike_prompts_in_tight_kv_and_waits_of_any_length_come_to_an_end(scenario, wait_s):
    turns = (WorkloadTurn(333, 900, wait_s), WorkloadTurn(77, 0, wait_s))
    siblings = [WorkloadEpisode(0, prompt, turns) for prompt in (5000, 100, 2500, 6000)]
    costs = structs.replace(scenario().costs, device_tokens=8000, step_s=1e-6)
    tight = replace(scenario(), costs=costs, workloads=(Workload("w", siblings),))
    assert simulate(tight, "sync").updates == 30


def test_the_seed_alone_decides_a_run(scenario):
    assert simulate(scenario()) == simulate(scenario()) != simulate(scenario("seed=1"))
