import asyncio
import json
import subprocess
import sys

import pytest

import launch
from rollouts.types.synthesized import ASSIGNMENT_TYPES, FORMS, MAX_DIFFICULTY
from synth.assignments.generator import Generator
from synth.graph.store import GraphStore, read_graph
from synth.pydoc_site import render_site
from tests.sites import handbook, serve, survey


def rollover(capsys, *words, code=0):
    assert launch.main(list(map(str, words))) == code
    return "".join(capsys.readouterr())


@pytest.fixture(autouse=True)
def own_signals(monkeypatch):
    monkeypatch.setattr(launch, "_stop_on_signals", lambda: None)


@pytest.mark.parametrize("kind", ASSIGNMENT_TYPES)
def test_seeds_give_distinct_tasks_of_every_form(kind):
    made = [Generator(kind, 4).draw(seed).task for seed in range(60)]
    assert len({each.id for each in made}) == 60
    assert {json.loads(each.row)["form"] for each in made} == set(FORMS[kind])


def test_no_kernel_of_an_evaluation_is_ever_trained():
    sides = (Generator("kernel", 2, ["maxpool"], is_eval=each) for each in (False, True))
    trained, held_out = ({side.draw(seed).task.id for seed in range(300)} for side in sides)
    assert len(held_out) > 10 and not trained & held_out


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        ({"type": "kernel"}, "", "does not go with its bundle"),
        ({"type": "search"}, "", "has no answer"),
        ({}, "reward = 'exact'", "is an assignment"),
    ],
)
def test_a_row_that_cannot_be_played_is_refused(tmp_path, capsys, change, keys, message):
    out, config = tmp_path / "t.jsonl", tmp_path / "run.toml"
    rollover(capsys, "synth", "--type=assistant", "--count=1", "--out", out)
    out.write_text(json.dumps(json.loads(out.read_text()) | change))
    config.write_text(f"[[tasks]]\nfile = 't.jsonl'\n{keys}")
    assert message in rollover(capsys, "check", config, code=2)


def test_a_seed_gives_the_same_task_in_any_process():
    ids = "[Generator(k, n).draw(s).task.id for k in TYPES for n in (1, 4) for s in range(4)]"
    code = f"from synth.assignments.generator import *\nTYPES = {ASSIGNMENT_TYPES}\nprint({ids})"
    runs = ({"PYTHONHASHSEED": each} for each in "12")
    assert len({subprocess.check_output([sys.executable, "-c", code], env=e) for e in runs}) == 1


@pytest.mark.parametrize(
    "form", ["matmul", "office", "blackbox", "modelling", "svg", "page", "webgl"]
)
def test_difficulty_gives_more_to_do(form):
    def size(level, seed):
        [kind] = [each for each in FORMS if form in FORMS[each]]
        brief = json.loads(Generator(kind, level, [form]).draw(seed).bundle)
        return brief.get("flops") or len(str(brief.get("program") or brief))

    sizes = [sum(size(level, seed) for seed in range(4)) for level in (1, 3, MAX_DIFFICULTY)]
    assert sizes[0] < sizes[1] < sizes[2]


def test_a_written_file_is_a_source(tmp_path, capsys):
    out, config = tmp_path / "t.jsonl", tmp_path / "run.toml"
    rollover(capsys, "synth", "--type", "assistant", "--difficulty", 1, "--count", 7, "--out", out)
    config.write_text("tasks = [{file = 't.jsonl'}, {type = 'assistant', difficulty = 3}]")
    checked = json.loads(rollover(capsys, "check", config, "--json"))
    assert (
        checked["tasks"] == 7 and "forward_mail" in checked["sample"][0]["messages"][0]["content"]
    )
    limited = rollover(capsys, "check", config, "--set=sampling.max_turns=32")
    assert "over 192 tool calls, and sampling.max_turns is 32" in limited
    assert "max_turns" not in rollover(capsys, "check", config)
    cold = rollover(
        capsys, "run", config, "--run-dir", tmp_path / "r", "--set=cold_start.steps=1", code=2
    )
    assert "needs a source of examples" in cold


def test_a_check_reads_each_graph_once(tmp_path, capsys, monkeypatch):
    with serve(handbook()[0]) as site:
        for name in "gh":
            asyncio.run(survey(tmp_path / name, site.url))
    read, graph = [], GraphStore.graph
    monkeypatch.setattr(GraphStore, "graph", lambda e: read.append(e.folder.name) or graph(e))
    (config := tmp_path / "run.toml").write_text(
        "tasks = [{graph = 'g', name = 'a'}, {graph = 'h', name = 'b'}, {graph = 'g', name = 'c'},"
        "{graph = 'g', type = 'assistant'}]"
    )
    rollover(capsys, "check", config)
    assert read == ["g", "h"]


async def test_subjects_come_from_a_graph_and_keep_to_their_side(tmp_path, capsys):
    with serve(render_site()) as site:
        await survey(tmp_path / "g", site.url)
    names, sources = {each.name for each in read_graph(tmp_path / "g").concepts}, []
    for side in ([], ["--eval"]):
        flags = ["--type=assistant", "--type=web", "--form=svg", "--held-out=0.5", *side]
        rollover(
            capsys,
            "synth",
            "--graph",
            tmp_path / "g",
            "--count=9",
            "--out",
            tmp_path / "t.jsonl",
            *flags,
        )
        rows = [json.loads(each) for each in (tmp_path / "t.jsonl").read_text().splitlines()]
        assert {each["form"] for each in rows} == {"office", "svg"}
        captions = {e["prompt"].split("“")[1].split("”")[0] for e in rows if e["form"] == "svg"}
        assert captions <= names and all(each["sources"] for each in rows)
        sources.append(captions)
    assert not sources[0] & sources[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give a --graph, or a --type"),
        ("--type=kernel --type=search", "a file of their own"),
        ("--type=kernel --form=svg", "no form 'svg'. Use swiglu"),
        ("--type=kernel --graph=g", "take nothing from a graph"),
        ("--type=web --hops=2", "--hops has no effect"),
        ("--graph=g --difficulty=2", "--difficulty and --form need"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(tmp_path, capsys, flags, message):
    out = tmp_path / "t.jsonl"
    assert message in rollover(capsys, "synth", "--count=1", "--out", out, *flags.split(), code=2)


@pytest.mark.slow
def test_a_missing_browser_is_found_before_anything_starts(tmp_path, capsys):
    (config := tmp_path / "run.toml").write_text(
        "sandbox.chromium = 'none'\n[[tasks]]\ntype = 'web'"
    )
    told = rollover(capsys, "run", config, "--run-dir", tmp_path / "run", code=2)
    assert "there is no program none" in told and "apt install chromium" in told
    assert not (tmp_path / "run").exists()
