import asyncio
import json
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from cluster.actors.synthesis import SynthesisActor
from rollouts.config import SourceConfig
from rollouts.envs.bundles import decode_bundle, read_bundle
from rollouts.errors import InputError
from synth.crawl import crawl
from synth.graph import build_graph, read_graph, write_graph
from synth.navigation import NavigationWriter
from synth.pages import MAX_PAGE_BYTES, fetch_pages, parse_page
from synth.pydoc_site import render_site, serve_site


@pytest.fixture(scope="module")
def concepts():
    async def main():
        async with serve_site() as url:
            return build_graph(await crawl(url, [fetch_pages, fetch_pages]))

    return asyncio.run(main())


def test_the_crawl_finds_every_page_and_the_graph_runs_from_coarse_to_fine(concepts):
    assert len(concepts) == len(render_site())
    [concept] = [each for each in concepts if each.name == "json.decoder.JSONDecoder.decode"]
    assert concept.definition.text.startswith("Return the Python representation")
    assert concept.related == [concept.parent]
    lineage = []
    while concept.parent is not None:
        concept = concepts[concept.parent]
        lineage.append(concept.name)
    assert lineage == ["json.decoder.JSONDecoder", "json.decoder", "json", "library"]


def test_a_graph_is_stored_whole(concepts, tmp_path):
    write_graph(tmp_path / "graph", concepts)
    assert read_graph(tmp_path / "graph") == concepts
    with pytest.raises(InputError, match="holds no concept graph"):
        read_graph(tmp_path)


def test_tasks_are_short_verifiable_repeatable_and_of_every_depth(concepts, tmp_path):
    async def write():
        writer = NavigationWriter(concepts)
        return [await writer.task(seed, tmp_path) for seed in range(150)]

    tasks = asyncio.run(write())
    assert tasks == asyncio.run(write())
    rows = [json.loads(task.row) for task in tasks]
    assert {len(row["route"]) for row in rows} == {1, 2, 3, 4}
    assert len({row["id"] for row in rows}) > 140
    for row in rows:
        pages = decode_bundle(read_bundle(tmp_path, row["bundle"])).pages
        clue = row["prompt"].split(": ", 1)[1]
        assert [page.title for page in pages if clue in page.text] == [row["answer"]]
        assert row["route"][-1].lower() not in re.findall(r"\w+", row["prompt"].lower())
        assert max(len(page.links) for page in pages) <= 4
        assert row["sources"][-1].endswith(row["answer"])


def test_a_page_is_read_as_text_with_the_place_of_its_summary():
    page = parse_page(
        "http://127.0.0.1/a/b",
        "<h1>A &amp; B</h1> <script>x()</script><p>Is\n <b>so</b>.<p><a href='../c#top'>c</a>"
        "<a href='http://['>broken</a>",
    )
    assert (page.title, page.summary, page.summary_start) == ("A & B", "Is so.", 6)
    assert [link.url for link in page.links] == ["http://127.0.0.1/c"]


def test_a_crawl_stays_on_its_host_and_within_its_limits():
    asked_elsewhere = []

    async def elsewhere(request):
        asked_elsewhere.append(request.path)
        return web.Response()

    async def main():
        async def site(request):
            if request.path == "/moved":
                raise web.HTTPFound(other.make_url("/"))
            links = [other.make_url("/"), "/moved", "/huge", f"{request.path}x"]
            body = "".join(f'<a href="{link}">link</a>' for link in links)
            padding = " " * MAX_PAGE_BYTES * (request.path == "/huge")
            return web.Response(text=body + padding, content_type="text/html")

        apps = [web.Application(), web.Application()]
        for app, handler in zip(apps, (site, elsewhere), strict=True):
            app.router.add_get("/{path:.*}", handler)
        async with Server(apps[0]) as server, Server(apps[1]) as other:
            return await crawl(str(server.make_url("/")), [fetch_pages], max_pages=6)

    assert [page.url.rpartition("/")[2] for page in asyncio.run(main())] == ["", "x", "xx", "xxx"]
    assert not asked_elsewhere


async def test_held_out_concepts_are_asked_about_in_evaluation_alone(concepts, tmp_path):
    write_graph(tmp_path / "graph", concepts)
    worker, clues = SynthesisActor(), {}
    for is_eval in (True, False):
        source = SourceConfig(graph=str(tmp_path / "graph"), held_out=0.25, eval=is_eval)
        tasks = [await worker.task(source, seed, tmp_path) for seed in range(150)]
        clues[is_eval] = {json.loads(task.row)["prompt"] for task in tasks}
        solved = [await worker.solved_task(source, seed) for seed in range(150, 250)]
        clues[is_eval] |= {each[0].observation.partition("\n")[0] for each in solved}
    assert min(map(len, clues.values())) > 80 and not clues[True] & clues[False]
