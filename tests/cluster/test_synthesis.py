"""From a site to a run, through the commands."""

import asyncio
import json
import shutil
import time
from collections import Counter

import pytest

from launch import main
from synth.graph.store import read_graph
from tests import tiny
from tests.project import ROOT
from tests.sites import handbook, serve, survey
from tests.synth import gliders


@pytest.mark.slow
def test_a_killed_crawl_goes_on_and_its_tasks_feed_a_run(project, address, background, tmp_path):
    pages, graph, out = handbook()[0], tmp_path / "graph", tmp_path / "made/tasks.jsonl"
    with serve(pages) as site:
        crawl = project.command("crawl", site.url, "--graph", graph, "--address", address)
        crawling = background([*crawl, "--rate=50"])
        while len(site.paths) < 60:
            assert crawling.poll() is None
            time.sleep(0.01)
        crawling.kill()
        crawling.wait()
        assert f"{len(pages)} pages" in project.finish(crawl).stdout
    assert len(read_graph(graph).concepts) == len(pages) >= len(site.paths) - 5

    project.output("synth", "--graph", graph, "--count", 20, "--out", out)
    model = tiny.save_model(tmp_path / "long", max_position_embeddings=1500)
    project.config.write_text(
        f"""
        updates = 1
        model.name = "{model}"
        sampling = {{ max_turn_tokens = 4, max_turns = 5 }}
        schedule = {{ groups_per_update = 4, group_size = 2 }}
        cold_start = {{ steps = 1, batch_size = 4 }}
        curriculum.enabled = true
        tasks = [
          {{ file = "made/tasks.jsonl" }},
          {{ graph = "graph", mix.domains.Kilns = 1 }},
          {{ file = "tasks.jsonl", env = "{ROOT}/tests/cluster/envs.py:Letters" }},
        ]
        """
    )
    project.run(address=address)
    shutil.rmtree(out.parent)
    project.resume("updates=2", address=address)
    # A random model earns nothing on the synthesized tasks, so the third source gives the signal.
    rows = [row for row in project.rows() if row["outcome"] == "no_signal"]
    rows = [row for row in rows if row["source"] != "tasks.jsonl"]
    assert Counter(row["source"] for row in rows).keys() == {"made/tasks.jsonl", "graph"}
    assert {json.loads(e["task"])["topic"] for e in rows if e["source"] == "graph"} == {"Kilns"}
    assert all("search <words>" in row["messages"][0]["content"] for row in rows)
    assert "same" in project.output(
        "replay", project.run_dir, "--episode", rows[0]["trajectory_id"]
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give a URL"),
        (["docs/index.html"], "is no web address"),
        (["file:///etc"], "is no web address"),
        (["http://127.0.0.1/", "--search=http://127.0.0.1/"], "without a --concept"),
    ],
)
def test_a_crawl_s_bad_input_is_named_before_anything_starts(tmp_path, capsys, words, message):
    assert main(["crawl", *words, f"--graph={tmp_path / 'graph'}"]) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "?"}, "line 1: has no answer"),
        ({"type": "search", "prompt": "", "answer": "", "bundle": "0" * 32}, "missing or damaged"),
        ({"type": "search", "prompt": "", "answer": "", "bundle": "../run"}, "missing or damaged"),
    ],
)
def test_a_row_without_an_env_needs_an_answer_or_its_bundle(project, row, message):
    project.write_tasks([row])
    assert message in project.run('tasks=[{file = "tasks.jsonl"}]', code=2).stderr
    assert not project.run_dir.exists()


@pytest.mark.slow
def test_a_run_trains_on_while_its_writer_fails_and_takes_its_tasks_once_it_works(
    project, address, background, tmp_path
):
    def run_until(command, condition):
        driver = background(command)
        project.until(driver, condition)
        driver.terminate()
        driver.wait(60)

    def has_trained_on_a_refusal(status):
        writer = status["writers"].get("graph", {})
        return status["version"] > 1 and writer.get("missed") and "401" in writer["problem"]

    def has_played_what_was_written(status):
        played = "graph" in status["by_source"]
        return played and status["writers"]["graph"]["kept"]

    with serve(gliders.pages()) as site:
        asyncio.run(survey(tmp_path / "graph", site.url))
    model = tiny.save_model(tmp_path / "long", max_position_embeddings=1500)
    project.write_tasks([{"id": "plain", "turns": 3, "wait_s": 0.2}])
    with serve(lambda _: (401, {}, "no such key")) as down, serve(gliders.model()) as up:
        project.config.write_text(
            f"""
            updates = 10000
            model.name = "{model}"
            sampling = {{ max_turn_tokens = 4, max_turns = 5 }}
            schedule = {{ groups_per_update = 4, group_size = 2 }}
            [[tasks]]
            graph = "graph"
            mix.types.written = 1
            writer = {{ url = "{down.url}", model = "m" }}
            [[tasks]]
            file = "tasks.jsonl"
            env = "{ROOT}/tests/cluster/envs.py:Letters"
            """
        )
        run_until(project.run_command(address=address), has_trained_on_a_refusal)
        assert {row["source"] for row in project.rows()} == {"tasks.jsonl"}
        shown = " ".join(project.output("status", project.run_dir).split())
        assert "which took other tasks" in shown and "status 401: no such key" in shown
        resume = project.resume_command(f"tasks.0.writer.url={up.url}", address=address)
        run_until(resume, has_played_what_was_written)
    tasks = [json.loads(row["task"]) for row in project.rows() if row["source"] == "graph"]
    assert tasks and {each["type"] for each in tasks} == {"written"}
    writer = project.status()["writers"]["graph"]
    assert writer["kept"] and not writer["problem"]
    project.output("replay", project.run_dir)
