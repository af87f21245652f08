"""`rollover simulate`, and the files that it reads."""

import json
import re
from pathlib import Path
from statistics import fmean

import pytest
from msgspec import inspect

import launch
from rollouts.config.toml import keys_of
from rollouts.simulator.config import SimulationConfig
from rollouts.simulator.setup import load_scenario
from rollouts.simulator.workload import REASONING, read_workload, reasoning_workload
from tests.simulator.workloads import episode, long_tailed, write


@pytest.fixture
def simulate(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(launch, "_stop_on_signals", lambda: None)
    path = long_tailed(tmp_path / "episodes.jsonl")

    def simulate(*words, code=0):
        assert launch.main(["simulate", "--workload", path, "--set", "updates=3", *words]) == code
        out, err = capsys.readouterr()
        return err if code else out

    return simulate


def test_both_outputs_say_that_they_are_simulated(simulate):
    result = json.loads(simulate("--policy", "sync", "--json"))
    assert result.items() >= {"simulated": True, "mean_batch": 128, "max_trained_age": 0}.items()
    assert result["goodput"] == result["trained_tokens_per_s"] > 0
    assert simulate().startswith("Simulated    rollover, 3 updates")


def test_a_preset_s_figures_can_be_changed_one_by_one(tmp_path):
    (tmp_path / "sim.toml").write_text('gpu = { name = "h200", memory_bytes = 80e9 }')
    path = long_tailed(tmp_path / "episodes.jsonl")
    default, changed = (load_scenario(path, file).costs for file in (None, tmp_path / "sim.toml"))
    assert changed.device_tokens == default.device_tokens
    assert changed.step_context_s == pytest.approx(default.step_context_s * 3.35 / 4.8)


def test_a_ranking_of_one_s_own_is_used(simulate, tmp_path):
    (tmp_path / "my_rank.py").write_text("def rank(standing):\n    return (-standing.group,)")
    tight = ("--set", "engine.max_batch=2", "--json")
    assert simulate(*tight, "--set", f"schedule.ranking={tmp_path}/my_rank.py:rank") != simulate(
        *tight
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--policy fast", "use one of: rollover, k3, sync, slime"),
        ("--workload nowhere.jsonl", "no such file or directory"),
        ("--workload /", "holds no run"),
        ("--set engine.cont=2", "Did you mean engine.count"),
        ("--set costs.lod_s=2", "Did you mean costs.load_s"),
        ("--set gpu.name=z80", "no preset 'z80'. Use one of: a100"),
        ("--set gpu=3", "gpu: Expected a table"),
        ("--set gpu.memory_bytes=1e9", "cannot hold 16 GB of weights"),
        ("--set kv.device_bytes=1e6", "an episode reaches"),
        ("--set schedule.release_age=-1", "schedule.release_age"),
        ("--set schedule.ranking=none.py:rank", "there is no Python file"),
    ],
)
def test_bad_input_is_named_with_its_fix(simulate, words, message):
    assert message in simulate(*words.split(), code=2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (episode("a"), "length >= 1"),
        (episode("a", (-1, 0, 0)), "output_tokens"),
        (episode("a", (1, 0, float("nan"))), "malformed"),
        (episode("a", (0, 0, 1)), "has no output tokens"),
        ({"group": "a", "turns": [{"output_tokens": 1}]}, "prompt_tokens"),
        (episode("a") | {"turns": [{"output_tokens": 1, "tool_secs": 1}]}, "key 'tool_secs'"),
        (episode("a", (1, 0, 0)) | {"setup_second": 5}, "as 'setup_seconds'"),
        ([], "Expected `object`"),
    ],
)
def test_a_bad_episode_is_named_by_its_line(simulate, tmp_path, row, message):
    path = write(tmp_path / "bad.jsonl", [episode("a", (1, 0, 0)), row])
    assert re.search(f"bad.jsonl, line 2: .*{message}", simulate("--workload", path, code=2))


def test_groups_of_other_sizes_are_filled_from_their_own_members_in_turn(tmp_path):
    rows = [episode("a", (length, 0, 0)) for length in (1, 2, 3)]
    workload = read_workload(Path(write(tmp_path / "w.jsonl", rows)))
    drawn = [each.sampled_tokens for index in range(3) for each in workload.draw(index, 2, 0)]
    assert drawn == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize("name", REASONING)
def test_generated_reasoning_has_the_published_size_mean_and_longest(name):
    workload = reasoning_workload(name)
    lengths = [each.sampled_tokens for group in workload.groups for each in group]
    found = (len(lengths), workload.group_size, round(fmean(lengths)), max(lengths))
    assert found == REASONING[name]


def test_the_manual_names_every_key_that_a_run_s_config_lacks():
    page = (Path(__file__).parents[2] / "docs/simulator.md").read_text()
    for key, kind in keys_of(SimulationConfig).items():
        table, _, name = key.partition(".")
        if table in ("gpu", "model", "cluster", "costs") and not isinstance(
            kind, inspect.StructType
        ):
            assert f"`{key}`" in page or f"`{name}`" in page
