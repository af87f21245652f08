"""Seed concepts, web search, and the explorers and writers that a model drives."""

import asyncio
import json
import re
from urllib.parse import parse_qs, urlsplit

import pytest
from msgspec import Struct

from rollouts.base.errors import InputError, RunError
from synth.endpoint import BudgetSpentError, Endpoint, ModelOptions
from synth.graph.store import read_graph
from tests.sites import handbook, page, serve, survey, synthesize

PAGES = {
    "/": page("Garden", "/water", "/soil"),
    "/water": page(
        "Water",
        text="Irrigation brings water to plants. Drip lines are irrigation that wastes little. "
        "An emitter is the outlet of the drip lines.",
    ),
    "/soil": page("Soil", text="Good soil needs less irrigation than sand does."),
}


class Number(Struct):
    value: int


def completion(content, tokens=50):
    text = content if isinstance(content, str) else json.dumps(content)
    return json.dumps(
        {"choices": [{"message": {"content": text}}], "usage": {"total_tokens": tokens}}
    )


def prompt_of(seen):
    return json.loads(seen.body)["messages"][0]["content"]


def edges(folder):
    graph = read_graph(folder)
    return {(graph.concepts[e.parent].name, graph.concepts[e.child].name) for e in graph.edges}


async def test_a_seed_concept_gathers_what_the_pages_own_index_finds(tmp_path):
    with serve(PAGES) as site:
        await survey(tmp_path, site.url)
    report = await survey(tmp_path, concepts=("irrigation", "astronomy"))
    assert {e for e in edges(tmp_path) if e[0] != "Garden"} == {
        ("irrigation", "Water"),
        ("irrigation", "Soil"),
    }
    assert report.growth["atomic"] == 1 and report.graph["concepts"] == 5


async def test_a_web_search_brings_pages_but_only_from_where_a_crawl_may_go(tmp_path):
    def results(seen):
        assert parse_qs(urlsplit(seen.path).query) == {"q": ["drip & lines"], "format": ["json"]}
        urls = [f"{site.url}water", other.url, "file:///etc/passwd"]
        return json.dumps({"results": [{"url": url} for url in urls]})

    with serve(PAGES) as site, serve(PAGES) as other, serve(results) as searx:
        options = {"concepts": ("drip & lines",), "search_url": searx.url}
        await survey(tmp_path / "named", f"{site.url}soil", **options)
        site.requests.clear()
        with pytest.raises(RunError, match="at a private address"):
            await survey(tmp_path / "open", **options)
    assert edges(tmp_path / "named") == {("drip & lines", "Water")}
    assert not other.requests and not site.requests


async def test_a_model_s_claims_are_kept_only_where_the_source_supports_them(tmp_path):
    def claims(*pairs):
        return {"concepts": [{"name": name, "quote": quote} for name, quote in pairs]}

    drip = "drip lines are irrigation that wastes little"
    replies = {
        "irrigation": claims(
            ("Drip lines", drip),
            ("Sprinklers", "Sprinklers throw water through the air."),
            ("Canals", "Irrigation brings water to plants."),
            ("soil", "Good soil needs less irrigation than sand does."),
        ),
        "Drip lines": "```json\n"
        + json.dumps(claims(("emitter", "An emitter is the outlet"), ("Irrigation", drip)))
        + "\n```",
        "emitter": "I cannot say.",
    }

    def model(seen):
        return completion(replies[re.findall('about "(.*?)"', prompt_of(seen))[-1]])

    with serve(PAGES) as site, serve(model) as server:
        options = {"concepts": ("irrigation",), "model": ModelOptions(server.url, "m")}
        report = await survey(tmp_path, site.url, **options)
        grown = {("irrigation", "Drip lines"), ("irrigation", "Soil"), ("Drip lines", "emitter")}
        assert {each for each in edges(tmp_path) if each[0] != "Garden"} == grown
        assert (report.growth["unsupported claims"], report.growth["malformed replies"]) == (2, 1)
        assert report.graph["edges that would close a cycle"] == 1
        await survey(tmp_path, site.url, **options)
        await survey(tmp_path, site.url)
        assert len(server.requests) == 3 and grown < edges(tmp_path)
    [topic] = [each for each in read_graph(tmp_path).concepts if each.name == "Drip lines"]
    assert (topic.definition, topic.url) == (f"D{drip[1:]}.", f"{site.url}water")


async def test_an_endpoint_is_retried_and_kept_within_its_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLOVER_API_KEY", "k")
    script = [(400, {}, "no schemas"), (503, {"Retry-After": "0"}, "")]
    with serve(lambda _: script.pop(0) if script else completion({"value": 1}, 400)) as server:
        endpoint = Endpoint(ModelOptions(f"{server.url}v1/", "m", 1300), tmp_path)
        assert await endpoint.ask("first", Number) == Number(1)
        asked = (endpoint.ask(str(each), Number) for each in range(9))
        answers = await asyncio.gather(*asked, return_exceptions=True)
        assert sum(isinstance(each, BudgetSpentError) for each in answers) == 7
        assert await endpoint.ask("first", Number) == Number(1)
    assert endpoint.counts == {"tokens": 1200, "requests": 3, "retries": 2, "cached replies": 1}
    assert ["response_format" in json.loads(e.body) for e in server.requests[:2]] == [True, False]
    assert {(e.path, e.headers["authorization"]) for e in server.requests} == {
        ("/v1/chat/completions", "Bearer k")
    }


@pytest.mark.parametrize(
    ("reply", "message"), [((401, {}, "bad key"), "status 401: bad key"), ("<p>", "no chat comp")]
)
async def test_an_endpoint_that_cannot_work_ends_the_command(tmp_path, reply, message):
    with serve(lambda _: reply) as server, pytest.raises(RunError, match=message):
        await Endpoint(ModelOptions(server.url, "m"), tmp_path).ask("?", Number)
    assert len(server.requests) == 1


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    with serve(handbook()[0]) as site:
        asyncio.run(survey(folder := tmp_path_factory.mktemp("graph"), site.url))
    return folder


def test_a_model_s_questions_pass_the_same_gates(graph, tmp_path):
    def model(seen):
        name = re.findall(r"says about (.*):", prompt_of(seen))[-1]
        quote = re.search(r"When the (.*) is worn, use (\w+) instead\.", prompt_of(seen))
        if not quote:
            return completion("")
        good = {
            "question": f"What replaces {name} once its {quote[1]} has worn?",
            "answer": quote[2],
            "quote": quote[0],
        }
        faults = [
            {},
            {"answer": "Nothing"},
            {"quote": f"Always use {quote[2]} in place of it."},
            {"question": f"Does {quote[2]} replace {name}?"},
            {"question": "What should be used instead?"},
            {"answer": 5},
        ]
        return completion(good | faults[sum(name.encode()) % len(faults)])

    with serve(model) as server:
        options = {"mix": {"types": {"written": 1}}, "model": ModelOptions(server.url, "m", 7000)}
        written, rows = synthesize(graph, tmp_path / "tasks.jsonl", 100, **options)
    assert written.notices == ["The model's budget is spent."] and len(rows) >= 5
    assert all(row["prompt"].startswith(f"What replaces {row['concept']} once") for row in rows)
    assert written.rejections["written"].keys() >= {
        *("a malformed reply", "the source does not support it"),
        *("the answer is in the prompt", "more than one answer"),
    }


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_replies_of_a_real_server_s_random_model_are_all_rejected_and_counted(
    servers, graph, tmp_path
):
    url = servers.start(servers, "vllm", "--served-model-name=m").url
    options = ModelOptions(url, "m", 6000)
    with serve(PAGES) as site:
        report = asyncio.run(survey(tmp_path / "g", site.url, concepts=("soil",), model=options))
    assert report.model["requests"] == 1 and report.model["tokens"] > 300
    assert report.growth["atomic"] == 1
    with pytest.raises(InputError, match=r"a malformed reply \(\d+\).*budget is spent"):
        synthesize(graph, tmp_path / "t.jsonl", 1, {"types": {"written": 1}}, model=options)
