import asyncio
import json
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from msgspec.structs import replace

from cluster.actors.synthesis import SynthesisActor
from launch import main
from rollouts.base.errors import InputError
from rollouts.config.schema import Config, SamplingConfig
from rollouts.config.sources.synthesized import GraphSource, MixConfig
from rollouts.types.synthesized import SynthesizedRow
from synth.site import Split
from synth.tasks.clues import links_by
from synth.tasks.gates import Gate, Novelty, RejectedError
from tests import tiny
from tests.benchmarks.audit import audit
from tests.sites import MARKUPS, handbook, page, serve, survey, synthesize

PAGES, WEIGHTS = handbook()
RESEARCH = {"types": {"search": 1, "browse": 2, "compare": 1, "aggregate": 1}}


def crawled(pages, folder):
    with serve(pages) as site:
        asyncio.run(survey(folder, site.url))
    return folder


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return crawled(PAGES, tmp_path_factory.mktemp("graph"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "tasks.jsonl"


def true_answer(row):
    """From the prompt and the site's HTML alone."""
    prompt, form = row["prompt"], row["form"].split()[0]
    quoted = re.findall("“(.*?)”", prompt)
    if form == "described":
        [name] = [name for name in WEIGHTS if f"<p>{quoted[0]}." in PAGES[f"/{name}"]]
        return name
    if form == "trail":
        name = quoted[0]
        for phrase in quoted[1:]:
            [name] = re.findall(rf'{phrase}[^<]*<a href="/(\w+)"', PAGES[f"/{name}"])
        return name
    if form == "shared":
        one, other = (set(re.findall(r'use <a href="/(\w+)"', PAGES[f"/{e}"])) for e in quoted)
        [name] = one & other
        return name
    ranked = sorted(quoted, key=WEIGHTS.get)
    total = str(sum(map(WEIGHTS.get, quoted)))
    answers = {"the lowest": ranked[0], "the highest": ranked[-1], "rank": ", ".join(ranked)}
    return next((answer for words, answer in answers.items() if words in prompt), total)


@pytest.mark.parametrize("markup", MARKUPS)
def test_every_answer_is_the_true_one_and_no_shortcut_finds_it(markup, tmp_path, out):
    _, rows = synthesize(crawled(handbook(markup)[0], tmp_path / "graph"), out, 400, RESEARCH)
    assert len({row["prompt"] for row in rows}) == len({row["id"] for row in rows}) == 400
    forms = {row["form"].split()[0] for row in rows}
    assert forms == {"described", "trail", "shared", "least", "most", "order", "total"}
    assert all(row["answer"] == true_answer(row) for row in rows)
    found = audit(out)
    assert found["solved"] == 1 and found["answer in the prompt"] == 0
    assert found["one search"] < 0.1
    assert found["a constant answer"] < 0.02 and found["a list of guesses"] == 0


def test_a_definition_that_begins_with_its_own_name_is_asked_about_without_it(tmp_path, out):
    does = {
        "Pump": "moves cold water from the well up to the roof",
        "Kiln": "bakes wet clay until it rings like a bell",
    }
    pages = {f"/{name}": page(name, text=f"The {name} {text}.") for name, text in does.items()}
    graph = crawled(pages | {"/": page("Works", *pages)}, tmp_path / "graph")
    _, rows = synthesize(graph, out, 2, {"types": {"search": 1}})
    assert {row["answer"]: row["clues"][0] for row in rows} == does


def test_the_same_seed_gives_the_same_file_in_any_process(graph, tmp_path):
    def written(seed, hashing):
        out = tmp_path / f"{seed}-{hashing}.jsonl"
        words = ["synth", "--graph", graph, "--count=150", "--out", out, f"--seed={seed}"]
        subprocess.run([sys.executable, "-m", "launch", *words], env={"PYTHONHASHSEED": hashing})
        return out.read_bytes()

    assert written(1, "1") == written(1, "2") != written(2, "1")


def test_the_mix_of_types_domains_depths_and_hops_is_as_stated(graph, out):
    mix = {
        "types": {"browse": 3, "compare": 1},
        "domains": {"Pumps": 1, "kilns": 1, "Looms": 1, "Mills": 1},
        "depths": {"2": 1},
        "hops": {"2": 1, "20-24": 1},
    }
    _, rows = synthesize(graph, out, 60, mix)
    assert Counter(row["topic"] for row in rows).keys() == {"Pumps", "Kilns", "Looms", "Mills"}
    trails = [row for row in rows if row["type"] == "browse"]
    assert 35 < len(trails) < 55 and 12 < sum(row["hops"] == 2 for row in trails) < 33
    assert all(row["hops"] in (2, *range(20, 25)) for row in trails)
    assert all(len(row["sources"]) == row["hops"] + 1 for row in trails)
    with pytest.raises(InputError, match="no concept fits"):
        synthesize(graph, out, 60, mix | {"depths": {"3-9": 1}})
    assert len(out.read_text().splitlines()) == 60


def test_training_and_evaluation_ask_about_different_concepts(graph, out):
    def asked(is_eval):
        _, rows = synthesize(graph, out, 200, RESEARCH, part=Split(0.3, is_eval))
        compared = {name for row in rows if "weight" in row["form"] for name in row["clues"]}
        return compared | {row["concept"] for row in rows}

    training, evaluation = asked(False), asked(True)
    assert len(training) > 80 and len(evaluation) > 30 and not training & evaluation


def test_asking_for_too_many_writes_what_there_is_and_says_so(graph, out, capsys):
    words = ["synth", f"--graph={graph}", "--count=1000000", f"--out={out}", "--type=search"]
    assert main(words) == 0
    count = len(out.read_text().splitlines())
    assert f"{count} of the 1,000,000 asked for" in capsys.readouterr().out
    assert main([*words, "--json"]) == 0
    rejected = json.loads(capsys.readouterr().out)["rejections"]
    definitions = Counter(re.search("<p>(.*?)<", PAGES[f"/{name}"])[1] for name in WEIGHTS)
    alike = sum(each for each in definitions.values() if each > 1)
    assert rejected["search"]["more than one answer"] == alike > 0
    assert count + sum(rejected["search"].values()) == len(WEIGHTS) and count > 140


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--type=riddle", "use one of search, bridge"),
        ("--type=written", "with --model-url"),
        ("--domain=Pump", "Did you mean 'Pumps'"),
        ("--hops=9-2", "as in 4-8"),
        ("--hops=1", "a browse task has 2 to"),
        ("--hops=3 --type=search", "is for bridge, mention, browse"),
        ("--hops=9 --type=bridge", "a bridge task has 2 or 3"),
        ("--concept=pumps", "is for a model's written tasks"),
        ("--samples=4", "both --policy-url and --policy"),
        ("--samples=1 --policy=p --policy-url=http://127.0.0.1", "can give no pass rate"),
        ("--eval", "needs --held-out"),
        ("--model=m", "both --model-url and --model"),
        ("--out=tasks.csv", "name a .jsonl file"),
        ("--graph=nowhere", "holds no concept graph"),
    ],
)
def test_bad_flags_are_named(graph, out, capsys, words, message):
    assert main(["synth", f"--graph={graph}", "--count=5", f"--out={out}", *words.split()]) == 2
    assert message in capsys.readouterr().err and not out.exists()


def hop(phrase, name):
    return f'If the {phrase} is worn, then you need <a href="/{name}">{name}</a> too. '


CHAIN = {
    "Ana": hop("brass lever", "Bob") + hop("steel rotor", "Dan"),
    "Bob": hop("spare valve", "Cyd") + hop("inner socket", "Dan"),
    "Cyd": "Terminus.",
    "Dan": "Siding.",
}


@pytest.mark.parametrize(
    ("change", "gate"),
    [
        ({}, None),
        ({"Cyd": "It has a spare valve and a brass lever."}, Gate.ONE_SEARCH),
        ({"Ana": CHAIN["Ana"] + "Cyd is its successor."}, Gate.ONE_SEARCH),
        ({"Bob": hop("rare whistle", "Cyd") + hop("inner socket", "Dan")}, Gate.NO_MATERIAL),
        ({"Ana": CHAIN["Ana"] + hop("rear flange", "Cyd")}, Gate.NO_MATERIAL),
        ({"Bob": CHAIN["Bob"] + hop("spare valve", "Ana")}, Gate.NO_MATERIAL),
    ],
)
def test_a_trail_with_a_shortcut_or_a_fork_is_rejected(tmp_path, out, change, gate):
    others = {f"Part{n}": f"A spare valve and brass lever, size {n}." for n in range(3)}
    texts = CHAIN | others | change
    pages = {f"/{name}": page(name, text=f"Quite small. {text}") for name, text in texts.items()}
    graph = crawled(pages | {"/": page("Home", "/Ana", *others)}, tmp_path / "g")
    mix = {"types": {"browse": 1}, "hops": {"2": 1}, "domains": {"Cyd": 1}}
    if gate:
        with pytest.raises(InputError, match=f"no task of that mix: {gate}"):
            synthesize(graph, out, 1, mix)
    else:
        [row] = synthesize(graph, out, 9, mix)[1]
        assert (row["clues"], row["answer"]) == (
            ["Ana", "after brass lever", "after spare valve"],
            "Cyd",
        )


@pytest.mark.parametrize(
    ("clue", "linked"),
    [
        ("after pump", [1]),
        ("before pump", []),
        ("after valve", [2]),
        ("before valve", [1]),
        ("after lever", [3]),
        ("after rotor", []),
        ("before gasket", []),
    ],
)
def test_a_clue_picks_the_nearest_link_within_reach(clue, linked):
    text = "A pump, a [#1], a valve, b [#2] and a lever. See c [#3], a rotor.\nA gasket, d [#4]."
    assert links_by(clue, text) == linked


def test_near_duplicates_and_common_answers_are_rejected():
    novelty, row = (
        Novelty(),
        SynthesizedRow(type="browse", prompt="", answer="x", clues=tuple("abcde")),
    )
    novelty.admit(row)
    for other, gate in [
        (replace(row, answer="y", clues=tuple("Abcdz")), Gate.NEAR_DUPLICATE),
        (replace(row, answer="X.", clues=tuple("pq")), Gate.COMMON_ANSWER),
    ]:
        with pytest.raises(RejectedError) as rejected:
            novelty.admit(other)
        assert rejected.value.gate is gate
    novelty.admit(replace(row, answer="y", clues=tuple("abxyz")))


def test_without_bubblewrap_repair_is_refused_by_name_and_left_out_by_default(graph, out):
    def synth(*words):
        command = [sys.executable, "-m", "launch", "synth", "--graph", graph, "--out", out]
        return subprocess.run(
            [*command, "--count=5", *words], env={"PATH": ""}, capture_output=True
        )

    refused, default = synth("--type=repair"), synth()
    assert refused.returncode == 2 and b"apt install bubblewrap" in refused.stderr
    assert default.returncode == 0 and b"no repair tasks" in default.stdout


async def test_a_run_s_draws_repeat_and_fit_its_limit_on_turns(graph, tmp_path):
    source = GraphSource(graph=str(graph), mix=MixConfig(**RESEARCH))
    config = Config(tasks=(source,), sampling=SamplingConfig(max_turns=8))
    one, other = SynthesisActor(config), SynthesisActor(config)
    tasks = [await one.task(0, seed, tmp_path) for seed in range(60)]
    assert tasks[::-1] == [await other.task(0, seed, tmp_path) for seed in reversed(range(60))]
    assert len({task.id for task in tasks}) > 55
    assert {task.topic.partition(" in ")[0] for task in tasks} == RESEARCH["types"].keys()
    assert max([len(await one.solved_task(0, seed)) for seed in range(60)]) <= 8


def test_navigation_tasks_are_short_verifiable_and_of_every_depth(tmp_path, out):
    tiny.save_graph(tmp_path / "graph")
    _, rows = synthesize(tmp_path / "graph", out, 150, {"types": {"navigate": 1}})
    assert {row["hops"] for row in rows} == {1, 2, 3, 4}
    shutil.rmtree(tmp_path / "graph")
    assert audit(out)["solved"] == 1
    for row in rows:
        pages = json.loads((tmp_path / f"bundles/{row['bundle']}.json").read_bytes())
        clue = row["prompt"].split(": ", 1)[1]
        assert [each["title"] for each in pages if clue in each["text"]] == [row["answer"]]
        assert row["clues"][-1].lower() not in re.findall(r"\w+", row["prompt"].lower())
        assert max(len(each["links"]) for each in pages) <= 4
