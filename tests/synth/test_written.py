"""A model's tasks, with scripted replies: what is kept, what is rejected, and a run's supply."""

import asyncio
import json
import re
import threading

import pytest
from msgspec.structs import replace

from cluster.actors.synthesis import SynthesisActor
from launch import main
from rollouts.analysis.status import _writer as status_of_writer
from rollouts.base.errors import InputError
from rollouts.config.schema import Config
from rollouts.config.sources.synthesized import GraphSource, MixConfig, WriterConfig
from rollouts.envs.synthesized.browsing import is_right
from rollouts.types.synthesized import SynthesizedRow
from synth.endpoint import ModelOptions
from synth.graph.concepts import Concept
from synth.tasks.gates import Gate
from synth.tasks.spans import evidence_in
from tests.benchmarks.audit import audit
from tests.sites import serve, survey, synthesize
from tests.synth import gliders
from tests.synth.gliders import GLIDERS, LANDS, TRAINERS, completion, model, solve


@pytest.fixture(scope="module")
def crawled(tmp_path_factory):
    with serve(gliders.pages()) as site:
        asyncio.run(survey(folder := tmp_path_factory.mktemp("graph"), site.url))
    return folder


@pytest.fixture
def graph(crawled, tmp_path):
    """A copy without cached replies."""
    (tmp_path / "graph").mkdir()
    (tmp_path / "graph/data.mdb").write_bytes((crawled / "data.mdb").read_bytes())
    return tmp_path / "graph"


def write(graph, reply, hops, count=6, budget=10**6, **options):
    with serve(reply) as server:
        mix = {"types": {"written": 1}, "hops": {str(hops): 1}}
        options["model"] = ModelOptions(server.url, "m", budget)
        return *synthesize(graph, graph.parent / "tasks.jsonl", count, mix, **options), server


def test_a_question_of_two_pages_names_neither_its_subject_nor_its_answer(graph):
    _, rows, server = write(graph, model(), 2)
    assert len(rows) == 6
    for row in rows:
        trainer = row["clues"][0]
        assert row["prompt"] == (
            f"According to the Encyclopedia of Flight, "
            f"who designed the glider that {trainer} is based on?"
        )
        assert row["answer"] == GLIDERS[TRAINERS[trainer]]
        assert [each.rpartition("/")[2] for each in row["sources"]] == [trainer, TRAINERS[trainer]]
    found = audit(graph.parent / "tasks.jsonl")
    assert (found["solved"], found["one search"], found["answer in the prompt"]) == (1, 0, 0)
    asked = [json.loads(each.body) for each in server.requests]
    assert all(each["response_format"]["type"] == "json_schema" for each in asked)
    statements = [
        e["messages"][-1]["content"] for e in asked if "___" in e["messages"][-1]["content"]
    ]
    assert statements and not any(by in each for by in GLIDERS.values() for each in statements)
    assert write(graph, lambda _: (500, {}, ""), 2, count=1)[1] == rows[:1]


def knows_all(question, passages):
    return solve(
        question,
        "\n".join(
            re.sub("<.*?>", "", e.partition("<h1>")[2].replace("</h1>", ": "))
            for e in gliders.pages().values()
        ),
    )


def guesses(question, passages):
    """Takes the second designer that it sees, which is the subject's among the look-alikes."""
    named = re.findall(r"designed by (\w+ \w+)", passages)
    return named[1:2] or solve(question, passages)


@pytest.mark.parametrize(
    ("reply", "hops", "gate"),
    [
        (lambda _: completion("I would rather not."), 1, Gate.MALFORMED),
        (model(ask=lambda _: "What is it?"), 1, Gate.MALFORMED),
        (model(ask=lambda e: f"Who sold {e.split()[0]}?"), 2, Gate.NO_QUESTION),
        (model(ask=lambda e: f"Who designed {e.split()[0]} for Mars?"), 2, Gate.UNSUPPORTED),
        (
            model(ask=lambda e: f"Who designed {e.split()[0]} as {GLIDERS[e.split()[0]]}?"),
            2,
            Gate.ANSWER_IN_PROMPT,
        ),
        (model(solve=lambda *_: ["Somebody Else"]), 1, Gate.OTHER_ANSWER),
        (model(solve=lambda *e: [*solve(*e), "Somebody Else"]), 1, Gate.ONE_ANSWER),
        (model(solve=knows_all), 1, Gate.KNOWN),
        (model(solve=guesses), 2, Gate.NEEDLESS_SOURCE),
    ],
)
def test_a_draft_that_fails_a_check_is_not_kept(graph, reply, hops, gate):
    with pytest.raises(InputError, match=rf"no task of that mix: .*{gate} \(\d+\)"):
        write(graph, reply, hops, concepts=(), budget=4000)


def test_seed_concepts_and_the_budget_bound_what_is_written(graph):
    glider = next(iter(GLIDERS))
    report, rows, _ = write(graph, model(), 1, concepts=(f"hills of {LANDS[glider]}",))
    assert [row["answer"] for row in rows] == [GLIDERS[glider]]
    report, rows, _ = write(graph, model(), 1, count=100, budget=3000)
    assert report.notices == ["The model's budget is spent."] and 5 < len(rows) < 20
    assert 2000 < report.model["tokens"] <= 3000


@pytest.mark.parametrize(
    ("text", "stated"),
    [
        (
            "A glider designed by Ana Roe in 1968.",
            {"Ana Roe": "X was designed by ___.", "1968": "X was designed in the year ___."},
        ),
        (
            "(Or Y) A glider for schools, built at Lake Works.",
            {"Lake Works": "X was built at ___."},
        ),
        (
            "Sets the pause. The default is 40 seconds.",
            {"40 seconds": "The default value of X is ___."},
        ),
        ("A glider designed by Ana Roe and Bob Doe.", {}),
        ("A wing for the glider designed by Ana Roe.", {}),
        ("The country code for El Salvador.", {}),
        ("X was not designed by Ana Roe.", {}),
        ("Its rival was designed by Ana Roe.", {}),
    ],
)
def test_a_span_is_offered_only_if_it_is_the_one_thing_said_of_the_subject(text, stated):
    found = evidence_in(Concept(name="X", kind="page", url="", text=text))
    assert {span.text: span.cloze.statement for each in found for span in each.spans} == stated


def test_a_checked_answer_may_have_an_article_or_be_its_entry_s_title():
    row = SynthesizedRow(
        type="written", prompt="", answer="OSF", aliases=("Open Foundation",), form="checked"
    )
    given = ("the OSF", "open foundation.", "OSF or MIT", "Open")
    assert [is_right(each, row) for each in given] == [True, True, False, False]
    numbers = [("4", "4.0"), ("100,000", "100000"), ("3.1", "3.10"), ("40", "4.0")]
    right = [is_right(given, replace(row, answer=answer)) for given, answer in numbers]
    assert right == [True, True, False, False]


def test_a_written_row_of_the_first_release_is_still_solved(graph):
    _, [row], _ = write(graph, model(), 1, count=1)
    row |= {"form": "quoted", "clues": row["clues"][1:]}
    old = {key: value for key, value in row.items() if key not in ("aliases", "pass_rate")}
    (graph.parent / "tasks.jsonl").write_text(json.dumps(old))
    assert audit(graph.parent / "tasks.jsonl")["solved"] == 1


def test_a_policy_s_pass_rate_is_measured_and_kept_within_a_band(graph, capsys, monkeypatch):
    """It always solves a third of the tasks, never another, and the rest every other time."""
    kinds, played, lock = {e: n % 3 for n, e in enumerate(LANDS)}, {}, threading.Lock()

    def policy(seen):
        turns = [each["content"] for each in json.loads(seen.body)["messages"]]
        assert "authorization" not in map(str.lower, seen.headers)
        if len(turns) == 1:
            return completion(f"<think>answer No</think>search {turns[0].splitlines()[0]}")
        name = turns[2].split()[0]
        with lock:
            played[name] = played.get(name, 0) + 1
            is_solved = [True, False, played[name] % 2][kinds.get(name, 1)]
        return completion(f"answer {name}") if is_solved else (400, {}, "the context is full")

    monkeypatch.setenv("ROLLOVER_API_KEY", "the writer's")
    out = graph.parent / "tasks.jsonl"
    with serve(policy) as server:
        words = f"synth --graph {graph} --out {out} --count 99 --type search --samples 2 --json"
        assert main([*words.split(), "--policy-url", server.url, "--policy=p"]) == 0
    rows = [json.loads(each) for each in out.read_text().splitlines()]
    assert {e["answer"]: e["pass_rate"] for e in rows} == {e: 0.5 for e in kinds if kinds[e] == 2}
    rejected = json.loads(capsys.readouterr().out)["rejections"]["search"]
    assert rejected[Gate.TOO_EASY] == 8 <= rejected[Gate.TOO_HARD]


def actor_of(graph, url, types, **options):
    writer = WriterConfig(url=url, model="m", **options)
    source = GraphSource(graph=str(graph), mix=MixConfig(types=types), writer=writer)
    return SynthesisActor(Config(tasks=(source,)))


async def until(actor, condition):
    async with asyncio.timeout(60):
        while not condition(status := await actor.writer_status(0)):
            await asyncio.sleep(0.02)
    return status


async def test_a_draw_never_waits_for_the_model_and_gets_its_tasks_once_it_recovers(graph):
    replies, bundles = [lambda _: (401, {}, "no such key")], graph.parent / "bundles"
    with serve(lambda seen: replies[0](seen)) as server:
        actor = actor_of(graph, server.url, {"written": 9, "search": 1}, budget_tokens=3000)
        tasks = [await actor.ready_task(0, seed, bundles) for seed in range(10)]
        assert {each.topic.split()[0] for each in tasks} == {"search"}
        status = await until(actor, lambda e: e.problem)
        assert "the endpoint fails" in status.problem and "no such key" in status.problem
        assert (status.kept, status.missed > 5) == (0, True)
        replies[0] = model()
        await until(actor, lambda e: "budget is spent" in e.problem)
    later = [await actor.ready_task(0, seed, bundles) for seed in (*range(14), 13)]
    assert later[:10] == tasks and later[-1] == later[-2]
    assert "written" in {each.topic.split()[0] for each in later}


async def test_draws_go_on_while_the_model_is_slow_and_status_says_so(graph):
    may_answer, answer, bundles = threading.Event(), model(), graph.parent / "bundles"
    with serve(lambda seen: may_answer.wait(60) and answer(seen)) as server:
        actor = actor_of(graph, server.url, {"written": 9, "search": 1}, budget_tokens=3000)
        tasks = [await actor.ready_task(0, seed, bundles) for seed in range(10)]
        line = status_of_writer(await actor.writer_status(0))
        may_answer.set()
        assert (await until(actor, lambda e: "budget is spent" in e.problem)).kept
    assert {each.topic.split()[0] for each in tasks} == {"search"}
    assert line.startswith("0 of 0 drafts kept") and line.endswith("slower than the run")


async def test_a_source_with_nothing_but_a_model_s_nonsense_has_no_task_and_says_why(graph):
    with serve(lambda _: completion("Bananas!")) as server:
        actor = actor_of(graph, server.url, {"written": 1}, budget_tokens=2000)
        assert await actor.ready_task(0, 0, graph.parent / "bundles") is None
        status = await until(actor, lambda e: e.has_ended)
    assert "most for a malformed reply; its budget is spent" in status.problem
    assert await actor.solved_task(0, 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mix": MixConfig(types={"written": 1}), "writer": None}, "need writer.url"),
        ({"mix": MixConfig(types={"search": 1})}, "writer has no effect"),
        ({"eval": True}, "the same tasks each time"),
        ({"writer": WriterConfig(url="host:80", model="m")}, "writer.url: write"),
    ],
)
def test_a_writer_that_cannot_work_is_refused(tmp_path, keys, message):
    keys = {"graph": "g", "writer": WriterConfig(url="http://127.0.0.1", model="m")} | keys
    with pytest.raises(InputError, match=message):
        GraphSource(**keys).anchored(tmp_path, "tasks[0]")
