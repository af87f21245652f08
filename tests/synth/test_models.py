"""Seed concepts, web search, and the explorers that a model drives."""

import asyncio
import json
from urllib.parse import parse_qs, urlsplit

import pytest
from msgspec import Struct

from rollouts.base.errors import InputError, RunError
from synth.endpoint import BudgetSpentError, Endpoint, ModelOptions
from synth.graph.store import read_graph
from tests.sites import page, serve, survey, synthesize
from tests.synth.gliders import completion, pages, prompt_of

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
    drip = "drip lines are irrigation that wastes little"
    replies = {
        "irrigation": {"concepts": ["Drip lines", "Sprinklers", "Canals", "soil"]},
        "Drip lines": f"```json\n{json.dumps({'concepts': ['emitter', 'Irrigation']})}\n```",
        "emitter": "I cannot say.",
    }

    def model(seen):
        return completion(replies[prompt_of(seen).rpartition("Concept: ")[2]])

    with serve(PAGES) as site, serve(model) as server:
        options = {"concepts": ("irrigation",), "model": ModelOptions(server.url, "m")}
        report = await survey(tmp_path, site.url, **options)
        grown = {("irrigation", "Drip lines"), ("irrigation", "Soil"), ("Drip lines", "emitter")}
        assert {each for each in edges(tmp_path) if each[0] != "Garden"} == grown
        assert (report.growth["unsupported claims"], report.growth["malformed replies"]) == (2, 1)
        assert report.graph["edges that would close a cycle"] == 1
        await survey(tmp_path, site.url, **options)
        await survey(tmp_path, site.url)
        assert len(server.requests) == 4 and grown < edges(tmp_path)
    [topic] = [each for each in read_graph(tmp_path).concepts if each.name == "Drip lines"]
    assert (topic.definition, topic.url) == (f"D{drip[1:]}.", f"{site.url}water")


async def test_an_endpoint_is_retried_and_kept_within_its_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLOVER_API_KEY", "k")
    script = [(400, {}, "no schemas"), (503, {"Retry-After": "0"}, "")]
    with serve(lambda _: script.pop(0) if script else completion({"value": 1}, 400)) as server:
        endpoint = Endpoint(ModelOptions(f"{server.url}v1/", "m", 1300), tmp_path)
        assert await endpoint.ask(["first"], Number) == Number(1)
        asked = (endpoint.ask([str(each)], Number) for each in range(9))
        answers = await asyncio.gather(*asked, return_exceptions=True)
        assert sum(isinstance(each, BudgetSpentError) for each in answers) == 7
        assert await endpoint.ask(["first"], Number) == Number(1)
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
        await Endpoint(ModelOptions(server.url, "m"), tmp_path).ask(["?"], Number)
    assert len(server.requests) == 1


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    with serve(pages()) as site:
        asyncio.run(survey(folder := tmp_path_factory.mktemp("graph"), site.url))
    return folder


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_replies_of_a_real_server_s_random_model_are_all_rejected_and_counted(
    servers, graph, tmp_path
):
    url = servers.start(servers, "vllm", "--served-model-name=m").url
    options = ModelOptions(url, "m", 6000)
    with serve(PAGES) as site:
        report = asyncio.run(survey(tmp_path / "g", site.url, concepts=("soil",), model=options))
    assert report.model["requests"] == 1 and report.model["tokens"] > 100
    assert report.growth["atomic"] == 1
    with pytest.raises(InputError, match=r"no task of that mix: .* \(\d+\).*budget is spent"):
        synthesize(graph, tmp_path / "t.jsonl", 1, {"types": {"written": 1}}, model=options)
