"""Whole runs of a tiny random model, through the command line and real Ray."""

import json
import socket
from pathlib import Path
from statistics import fmean

import pytest

from tests import tiny

EXACT = ("engine.dtype=float32", "train.dtype=float32")
"""Also on a GPU."""


def versions(row):
    return set(row["versions"]) - {None}


@pytest.mark.parametrize(("temperature", "placement"), [(1.0, "disaggregated"), (0.7, "colocated")])
def test_under_recompute_every_log_probability_is_that_of_its_version_s_checkpoint(
    project, address, temperature, placement
):
    project.run(
        "kv.across_updates=recompute",
        f"kv.device_bytes={448 * tiny.TOKEN_BYTES}",
        f"sampling.temperature={temperature}",
        f"schedule.placement={placement}",
        "updates=8",
        *EXACT,
        address=address,
    )
    rows, status = project.rows(), project.status()
    assert max(tiny.logprob_gaps(project.run_dir, rows, temperature)) < 1e-3
    assert any(len(versions(row)) > 1 for row in rows if row["outcome"] == "trained")
    assert (status["state"], status["version"]) == ("finished", 8)
    assert status["carried"] > 0 and status["kv"]["restored_bytes"] > 0
    gaps = [update["metrics"]["logprob_gap"] for update in status["history"]]
    assert gaps[0]["tokens"] == status["history"][0]["metrics"]["loss_tokens"]
    assert max(gap["largest"] for gap in gaps if gap) < 1e-3
    assert "from the trainer's on average" in project.output("status", project.run_dir)


@pytest.mark.slow
def test_a_hybrid_model_trains_and_its_states_come_back_from_the_pool(project, address, tmp_path):
    folder = tiny.save_model(tmp_path / "kimi", "kimi_linear")
    settings = [f"model.name={folder}", "kv.across_updates=recompute", "kv.device_bytes=150_000"]
    project.run(*settings, *EXACT, address=address)
    assert max(tiny.logprob_gaps(project.run_dir, project.rows(), 1.0)) < 1e-3
    assert project.status()["kv"]["restored_bytes"] > 0


@pytest.mark.slow
def test_under_keep_old_kv_comes_back_from_disk_and_that_check_can_tell(project, address):
    project.run("schedule.release_age=4", "kv.host_bytes=0", *EXACT, address=address)
    assert project.status()["kv"]["restored_bytes"] > 0
    assert max(tiny.logprob_gaps(project.run_dir, project.rows(), 1.0)) > 1e-2
    gaps = [update["metrics"]["logprob_gap"] for update in project.status()["history"]]
    assert max(gap["largest"] for gap in gaps if gap) > 1e-2
    assert not (project.run_dir / "kv").exists()


@pytest.mark.slow
def test_the_policy_learns_and_every_advantage_follows_from_its_frozen_set(project, address):
    project.run(
        "updates=40", "train.keep_checkpoints=1", "train.learning_rate=1e-2", address=address
    )
    rewards = [update["mean_reward"] for update in project.status()["history"]]
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.2
    released = [row for row in project.rows() if row["advantage"] is not None]
    for row in released:
        siblings = [each for each in released if each["group_id"] == row["group_id"]]
        if others := [
            each["reward"] for each in siblings if each["in_baseline"] and each is not row
        ]:
            assert row["baseline"] == pytest.approx(fmean(others))
        assert row["advantage"] == pytest.approx(row["reward"] - row["baseline"])
    assert any(not row["in_baseline"] and row["outcome"] == "trained" for row in released)
    assert {path.name for path in (project.run_dir / "checkpoints").iterdir()} == {"v0", "v40"}


@pytest.mark.slow
def test_sync_trains_on_policy_and_outlives_an_environment_that_kills_its_process(project, address):
    project.write_tasks([{"id": "good", "turns": 3}, {"id": "bad", "turns": 1, "fault": "exit"}])
    done = project.run("schedule.policy=sync", "env.retries=1", "updates=2", address=address)
    assert done.stdout.count("an attempt failed: the environment's process died during step") == 1
    rows = project.rows()
    assert {row["task_id"] for row in rows} == {"good", "bad"}
    for row in rows:
        if row["task_id"] == "bad":
            assert (row["outcome"], row["attempts"], row["reward"]) == ("failed", 2, None)
            assert "process died" in row["stop_reason"]
        else:
            assert (row["attempts"], row["turns"], versions(row)) == (1, 3, {row["trained_at"]})


@pytest.mark.slow
def test_two_engines_evaluate_on_one_version_and_follow_a_ranking_of_one_s_own(project, address):
    (project.folder / "held_out.jsonl").write_text(
        '{"id": "x", "turns": 4}\n{"id": "y", "turns": 5}'
    )
    (project.folder / "rank.py").write_text(
        "def rank(s):\n    return (s.group, s.running_in_group)"
    )
    text = project.config.read_text()
    source = text[text.index("[{") + 1 : text.index("}]")].replace("tasks.jsonl", "held_out.jsonl")
    project.config.write_text(text.replace("}]", f"}}, {source}, eval = true }}]"))
    settings = ["engine.count=2", "engine.max_batch=2", "kv.across_updates=recompute"]
    settings += ["schedule.placement=disaggregated", "schedule.ranking=rank.py:rank"]
    done = project.run(*settings, "eval.every=3", "eval.samples=2", address=address)
    rows, evaluations = project.rows(), project.status()["evaluations"]
    assert max(tiny.logprob_gaps(project.run_dir, rows, 1.0)) < 1e-3
    assert [each["version"] for each in evaluations] == [0, 3, 4]
    assert "version 3 on held_out.jsonl: reward" in done.stdout
    held_out = [row for row in rows if row["source"] == "held_out.jsonl"]
    assert {row["outcome"] for row in held_out} == {"collected"}
    assert len({(row["task_id"], row["env_seed"]) for row in held_out}) == 2
    for each in evaluations:
        rewards = [row["reward"] for row in held_out if versions(row) == {each["version"]}]
        assert (len(rewards), fmean(rewards)) == (4, pytest.approx(each["mean_reward"]))
    assert "on engine 1" in project.output("replay", project.run_dir, "--show", "t2")

    predicted = json.loads(project.output("simulate", "--workload", project.run_dir, "--json"))
    assert (predicted["updates"], predicted["source_shares"]) == (4, [1.0])


@pytest.mark.slow
def test_an_update_waits_for_an_evaluation_s_slowest_episode_only_so_long(project, address):
    rows = [{"id": "quick", "turns": 4}, {"id": "slow", "turns": 30, "wait_s": 0.6}]
    (project.folder / "held_out.jsonl").write_text("\n".join(map(json.dumps, rows)))
    text = project.config.read_text()
    source = text[text.index("[{") + 1 : text.index("}]")].replace("tasks.jsonl", "held_out.jsonl")
    project.config.write_text(text.replace("}]", f"}}, {source}, eval = true }}]"))
    settings = ["updates=1", "eval.max_wait_s=5", "sampling.max_turns=30"]
    assert "(eval.max_wait_s)" in project.run(*settings, address=address).stdout
    results = [(e["version"], e["finished"], e["failed"]) for e in project.status()["evaluations"]]
    assert results == [(0, 1, 1), (1, 2, 0)]  # nothing waits for the last
    assert [e["task_id"] for e in project.rows() if e["outcome"] == "failed"] == ["slow"]


def test_a_task_that_is_both_evaluated_and_trained_is_refused(project):
    text = project.config.read_text()
    source = text[text.index("[{") + 1 : text.index("}]")]
    project.config.write_text(text.replace("}]", f"}}, {source}, eval = true }}]"))
    assert "its task tasks.jsonl:1 is also in" in project.run(code=2).stderr


@pytest.mark.slow
def test_a_run_with_nothing_to_learn_ends_and_says_why(project, address):
    project.write_tasks([{"id": "flat", "turns": 1, "reward": 1}])
    assert "same reward" in project.run("schedule.policy=k3", address=address, code=1).stderr
    assert (project.status()["state"], project.status()["version"]) == ("failed", 0)


@pytest.mark.slow
def test_the_example_runs(project, address, model):
    project.config = Path(__file__).parents[2] / "examples/guess/run.toml"
    project.run(f"model.name={model}", "updates=1", "sampling.max_turn_tokens=24", address=address)
    assert all("secret" in json.loads(row["task"]) for row in project.rows())


@pytest.mark.slow
def test_a_graph_feeds_a_cold_start_and_a_run_beside_a_file(project, address, tmp_path):
    tiny.save_graph(tmp_path / "graph")
    both = '}, { graph = "graph", mix.types.navigate = 1 }]'
    project.config.write_text(project.config.read_text().replace("}]", both))
    done = project.run(
        "cold_start.steps=2", "cold_start.batch_size=2", "updates=2", address=address
    )
    assert "2 steps on 4 examples" in done.stdout
    browsed = [row for row in project.rows() if row["source"] == "graph" and row["turns"]]
    assert browsed and all("Links: " in row["messages"][0]["content"] for row in browsed)


@pytest.mark.slow
def test_a_model_that_cannot_run_is_bad_input_and_leaves_no_directory(project, address, tmp_path):
    folder = tiny.save_model(tmp_path / "gemma", "gemma2")
    assert "Gemma2" in project.run(f"model.name={folder}", address=address, code=2).stderr
    assert not project.run_dir.exists()


def test_an_address_with_no_ray_behind_it_is_bad_input(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "cannot join Ray" in project.run(address=address, code=2).stderr
