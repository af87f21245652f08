"""Whole runs with the settings of other recipes."""

import json
from collections import defaultdict
from statistics import fmean, stdev

import pytest
from safetensors.numpy import load_file

from tests import tiny
from tests.analysis.browser import chromium, opened
from tests.project import ROOT, ROWS

pytestmark = pytest.mark.slow

OWN = """
from pathlib import Path


def advantage(reward, others):
    return reward - min(others)


def loss(logprobs, sampled, advantages, ages):
    if len(logprobs) > 3 and Path(__file__).with_name("broken").exists():
        return logprobs * float("nan")
    return -(logprobs - sampled).mean().exp() * advantages * 0.9**ages
"""


def stored_versions(project):
    return sorted(int(each.name[1:]) for each in project.run_dir.glob("checkpoints/v*"))


def test_a_user_s_loss_that_fails_loses_nothing_and_every_setting_outlasts_a_resume(
    project, address
):
    (project.folder / "own.py").write_text(OWN)
    settings = ["train.loss=own.py:loss", "train.advantage=own.py:advantage", "train.minibatches=2"]
    settings += ["train.warmup_updates=2", "train.lr_schedule=cosine", "train.weight_decay=0.1"]
    settings += ["train.kl_weight=0.1", "train.entropy_weight=0.01", "schedule.refill=true"]
    (project.folder / "broken").touch()
    failed = project.run(*settings, "train.keep_checkpoints=1", address=address, code=2)
    assert "own.py:loss or its gradient is NaN" in failed.stderr
    (project.folder / "broken").unlink()
    project.resume(address=address)
    project.resume("updates=6", "train.advantage=grpo", "train.kl_weight=0", address=address)
    history = project.status()["history"]
    rates = [each["metrics"]["learning_rate"] / 3e-3 for each in history]
    assert rates == pytest.approx([0.5, 1, 1, 0.5, 0.5, 0.146], abs=1e-3)
    assert [each["metrics"]["reference_kl"] is None for each in history] == [False] * 4 + [True] * 2
    again = project.output("replay", project.run_dir, "--train", "--run-dir", project.folder / "x")
    assert again.splitlines()[-2].endswith("the same weights")
    project.output("export", project.run_dir, "--out", out := project.folder / "out.jsonl")
    groups = defaultdict(list)
    for row in map(json.loads, out.read_bytes().splitlines()):
        assert row["attempts"] == 1 and row["outcome"] != "failed"
        groups[row["group_id"]] += [row] * bool(row["in_baseline"])
    first, *_, last = sorted(
        (own for own in groups.values() if len(own) == 3),
        key=lambda own: own[0]["timeline"][-1]["end_s"],
    )
    a, b, c = (row["reward"] for row in first)
    assert first[0]["advantage"] == pytest.approx(a - min(b, c))
    rewards = [row["reward"] for row in last]
    assert last[0]["advantage"] == pytest.approx(
        (rewards[0] - fmean(rewards)) / (stdev(rewards) + 1e-4)
    )


def test_a_lora_run_is_exact_keeps_its_best_and_shows_each_data_source(project, address):
    project.write_tasks([row | {"data_source": f"<b>{row['turns'] % 2}"} for row in ROWS])
    held_out = [{"id": f"held-{n}", "turns": 1} for n in range(3)]
    (project.folder / "eval.jsonl").write_text("\n".join(map(json.dumps, held_out)))
    entry = f'{{ file = "eval.jsonl", env = "{ROOT}/tests/cluster/envs.py:Letters", eval = true }}'
    project.config.write_text(project.config.read_text().replace('" }]', f'" }}, {entry}]'))
    settings = ["train.lora_rank=4", "kv.across_updates=recompute", "train.learning_rate=0.02"]
    settings += ["eval={every=2, samples=2, temperature=0}", "curriculum.pass_reward=0.1"]
    settings += ["sampling.max_tokens=60", "effort.overlong_tokens=40"]
    project.run(*settings, "updates=5", address=address)
    rows = project.rows()
    trained = [row for row in rows if row["source"] == "tasks.jsonl"]
    assert max(tiny.logprob_gaps(project.run_dir, trained, 1.0)) < 1e-3
    assert any(len(set(row["versions"]) - {None}) > 1 for row in trained if row["trained_at"])
    greedy = [row["logprobs"] for row in rows if row["source"] == "eval.jsonl"]
    assert {each for own in greedy for each in own} == {None, 0.0}
    finished = [row for row in trained if row["reward"] is not None]
    lengths = [sum(each is not None for each in row["versions"]) for row in finished]
    penalties = [row["raw_reward"] - row["reward"] for row in finished]
    assert penalties == pytest.approx([max(0, each - 20) / 40 for each in lengths])
    assert max(penalties) > 0

    status = project.status()
    own = [row for row in finished if json.loads(row["task"])["data_source"] == "<b>1"]
    shown = status["by_source"]["tasks.jsonl/<b>1"]
    assert shown["reward"] == pytest.approx(fmean(row["reward"] for row in own))
    assert shown["turns"] == pytest.approx(fmean(row["turns"] for row in own))
    assert [each["k"] for each in status["evaluations"][-1]["pass_at"]] == [1, 2]
    project.output("report", project.run_dir, "--out", project.folder / "page.html")
    with chromium() as browser, opened(browser, project.folder / "page.html") as page:
        assert page.locator("#entropy circle").count() == 5
        assert "tasks.jsonl/<b>1" in page.inner_text("#by-source")
        members = page.locator("#members > div > p").all_inner_texts()
        assert len(members) > 1 and all("reward" in each for each in members)

    keeping = ["train.keep_checkpoints=1", "train.keep_every=3", "train.keep_best=true"]
    project.resume("updates=8", *keeping, address=address)
    assert stored_versions(project) == sorted({0, 3, 6, 8, project.status()["best_version"]})
    assert all(".lora_" in e for e in load_file(project.run_dir / "optimizer/v8/adamw.safetensors"))
    again = project.output("replay", project.run_dir, "--train", "--run-dir", project.folder / "x")
    assert again.splitlines()[-2].endswith("the same weights")
