"""Assignments and a judge in whole runs, with a tiny random model."""

import json
import subprocess
import threading
from collections import Counter, defaultdict

import pytest
from tokenizers import Regex, decoders

from rollouts.runs import read_trajectories
from rollouts.tasks.bundles import write_bundle
from rollouts.trainer.cold_start.best import best_trajectories
from synth.assignments.generator import Generator
from tests import tiny
from tests.assignments.working import writing
from tests.judge.stand_in import judging, material_of
from tests.playing import call
from tests.project import ROOT

pytestmark = pytest.mark.slow


def model_that_says(folder, text):
    """Its tokenizer reads any token as that text."""
    model, words = tiny.save_model(folder, max_position_embeddings=2**15), tiny.tokenizer()
    words.backend_tokenizer.decoder = decoders.Replace(Regex(".+"), text)
    words.save_pretrained(model)
    return f"model.name={model}"


def test_the_example_plays_all_five_kinds(project, address):
    model = model_that_says(project.folder / "model", call("bash", command="ls"))
    project.config = ROOT / "examples/task_mix.toml"
    project.run(
        model, "sampling={max_turn_tokens=1, max_turns=2}", "eval.samples=1", address=address
    )
    rows = project.rows()
    kinds = ("verifiable", "kernel", "assistant", "research", "web")
    assert Counter(each["source"] for each in rows) == dict.fromkeys(kinds, 3)
    assert {(each["outcome"], each["reward"]) for each in rows} == {("collected", 0)}
    assert "reference.py" in {each["messages"][2]["content"] for each in rows}


def test_a_killed_run_ends_each_assignment_as_an_unbroken_one_does(project, address):
    """Every turn makes the same calls, and each kind has tools for some of them."""
    made = {
        "a": Generator("assistant"),
        "k": Generator("kernel"),
        "w": Generator("web", 1, ["svg"]),
    }
    briefs = {}
    for name, generator in made.items():
        task, bundle = generator.draw(0)
        (project.folder / f"{name}.jsonl").write_text(task.row)
        write_bundle(project.folder / "bundles", bundle)
        briefs[name] = json.loads(bundle)
    calls = [
        *(call("wait"), call("query", values=[3])),
        call("bash", command="sleep .4; echo >>n; wc n"),
        writing("image.svg", briefs["w"]["reference"]),
        writing("kernel.c", briefs["k"]["expert"]),
    ]
    settings = [model_that_says(project.folder / "model", "".join(calls)), "train.kind=none"]
    settings += [
        "tasks=[{file='a.jsonl'}, {file='w.jsonl'}, {type='research', forms=['blackbox'], count=1},"
        " {file='k.jsonl'}]",
        "sampling={max_turn_tokens=1, max_turns=8}",
        "eval.samples=2",
    ]

    def is_midway(_):
        others = (e for e in read_trajectories(project.run_dir) if e.source != "a.jsonl")
        return any(2 <= each.turns <= 4 for each in others)

    with subprocess.Popen(project.run_command(*settings, address=address)) as driver:
        project.until(driver, is_midway)
        driver.kill()
    assert any(0 < e["turns"] < 8 and e["outcome"] == "pending" for e in project.rows())
    project.resume(address=address)
    whole = {each["source"]: each for each in project.rows() if each["stop_reason"] == "max_turns"}
    assert (len(whole), whole["w.jsonl"]["reward"]) == (4, 1)
    assert whole["k.jsonl"]["reward"] > 0
    assert best_trajectories(project.run_dir, 1)[0].segments  # as text they would lose their tools
    for each in (whole["a.jsonl"], whole["research"]):
        assert "8 turns" in project.output(
            "replay", project.run_dir, "--episode", each["trajectory_id"]
        )


def score(text):
    return sum(map(ord, text)) % 11


def test_a_tournament_is_trained_across_a_kill_and_a_failure_is_no_zero(project, address):
    project.write_tasks([{"id": each, "prompt": each} for each in ("a", "b", "c", "refused")])
    is_open, is_asked = threading.Event(), threading.Event()

    def instead(seen):
        if "results" in (material := material_of(seen)) and material["task"].startswith("user"):
            is_asked.set()
            is_open.wait(60)
            return (403, {}, "no") if "refused" in material["task"] else None
        return None

    with judging(score, instead=instead) as server:
        source = "tasks=[{file='tasks.jsonl', reward='judge'}]"
        settings = [source, f"judge={{url='{server.url}', model='m'}}", "eval.samples=3"]
        with subprocess.Popen(project.run_command(*settings, address=address)) as driver:
            project.until(driver, lambda _: is_asked.is_set())
            driver.kill()
        assert {(e["outcome"], e["reward"]) for e in project.rows()} == {("pending", None)}
        is_open.set()
        project.resume(address=address)
        groups, rows = defaultdict(list), project.rows()
        for each in read_trajectories(project.run_dir):
            groups[each.group_id].append(each)
        refused = {(e["outcome"], e["reward"]) for e in rows if e["task_id"] == "refused"}
        assert refused - {("pending", None)} == {("failed", None)}
        trained = [group for group in groups.values() if group[0].outcome == "trained"]
        assert len(trained) >= 3
        for group in trained:
            scores = [score(each.messages[1]["content"]) for each in group]
            wins = [sum((a > b) + (a == b) / 2 for b in scores) - 0.5 for a in scores]
            assert [each.reward for each in group] == [each / 2 for each in wins]
            assert all(each.in_baseline and len(each.judgement["bouts"]) == 4 for each in group)
        assert "the judge's rewards" in project.output(
            "replay", project.run_dir, "--show", trained[0][0].trajectory_id
        )

        project.write_tasks([{"prompt": each} for each in "abc"])
        project.run_dir = project.folder / "cold"
        settings.append("train.kind=none")
        project.run(*settings, address=address)
        project.run_dir = project.folder / "short"
        project.run(*settings, "effort.budgets=cold", "tasks.0.sigma=0.5", address=address)
    long = [e for e in read_trajectories(project.run_dir) if e.judgement["too_long"]]
    assert long and {each.reward for each in long} == {0}


def test_a_judge_that_does_not_answer_is_found_before_any_sampling(project, address):
    project.write_tasks([{"prompt": "a"}])
    with judging(instead=lambda _: (404, {}, "no such model")) as server:
        judge = f"judge={{url='{server.url}', model='m'}}"
        source = "tasks=[{file='tasks.jsonl', reward='judge'}]"
        told = project.run(source, judge, address=address, code=2).stderr
    assert "no such model. Check judge.url" in told
