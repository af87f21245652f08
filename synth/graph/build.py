"""Builds the graph from the stored pages and findings, deterministically."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from itertools import groupby, islice

import msgspec
from msgspec.structs import replace

from synth.graph.concepts import Concept, Edge, Fact, Finding, Mention, Name
from synth.graph.outline import Boilerplate, OutlineNode
from synth.graph.sitemap import Sitemap
from synth.graph.store import GraphDraft, GraphStore
from synth.graph.taxonomy import Taxonomy
from synth.web.crawl import Visit
from synth.web.pages import digest
from synth.web.urls import origin_of, page_of

PAGES_PER_JOB = 16
JOBS = 8

Explore = Callable[[list[bytes], Boilerplate], Awaitable[bytes]]
"""Runs `outline_encoded`, possibly in another process."""


async def build_graph(store: GraphStore, explore: Explore) -> Counter[str]:
    sitemap = Sitemap(store.all("visits", Visit), store.crawls().seeds)
    findings = list(store.all("findings", Finding))
    with store.rebuilding() as draft:
        builder = _Builder(draft, sitemap)
        async with aclosing(_outlines(store, sitemap, explore)) as outlines:
            async for url, nodes in outlines:
                builder.add_page(url, nodes)
        builder.join_pages()
        for finding in findings:
            builder.adopt(finding, store.page_text(page_of(finding.child.url)))
        builder.write_edges()
    return builder.counts


async def _outlines(
    store: GraphStore, sitemap: Sitemap, explore: Explore
) -> AsyncGenerator[tuple[str, list[OutlineNode]]]:
    """Outline the pages in parallel, and yield the outlines in page order."""
    boilerplate = sitemap.boilerplate
    batches = (
        (origin, batch)
        for origin, urls in groupby(sitemap.pages, origin_of)
        for batch in iter(lambda: list(islice(urls, PAGES_PER_JOB)), [])  # noqa: B023
    )
    jobs: deque[tuple[list[str], asyncio.Future[bytes]]] = deque()
    try:
        while True:
            for origin, urls in islice(batches, JOBS - len(jobs)):
                pages = list(map(store.encoded_page, urls))
                jobs.append((urls, asyncio.ensure_future(explore(pages, boilerplate[origin]))))
            if not jobs:
                return
            urls, job = jobs.popleft()
            for each in zip(
                urls, msgspec.msgpack.decode(await job, type=list[list[OutlineNode]]), strict=True
            ):
                yield each
    finally:
        for _, job in jobs:
            job.cancel()


class _Builder:
    def __init__(self, draft: GraphDraft, sitemap: Sitemap) -> None:
        self.counts: Counter[str] = Counter()
        self._draft, self._sitemap, self._taxonomy = draft, sitemap, Taxonomy()
        self._places: dict[str, dict[str, int]] = {}  # by page and anchor
        self._names: list[str] = []

    def add_page(self, url: str, nodes: list[OutlineNode]) -> None:
        numbers: list[int] = []
        for node in nodes:
            concept, next_number = node.concept, len(self._taxonomy)
            content = concept.text and digest(concept.text.encode())
            numbers.append(self._taxonomy.add(Name(concept.name, concept.url), content))
            if numbers[-1] == next_number:
                self._draft.put("concepts", next_number, node)  # until its links can be resolved
                self._names.append(concept.name)
            else:
                self.counts["reused"] += 1
            if node.parent is not None:
                self._connect(Edge(numbers[node.parent], numbers[-1], concept.name, url))
        anchors = {a: n for n, node in zip(numbers, nodes, strict=True) for a in node.anchors}
        self._places[url] = anchors | {"": numbers[0]}

    def join_pages(self) -> None:
        for url, candidates in self._sitemap.parents():
            child = self._places[url][""]
            for parent, label in candidates:
                edge = Edge(self._places[parent][""], child, label or self._names[child], parent)
                if self._taxonomy.connect(edge):
                    break
        for number in range(len(self._taxonomy)):
            node = self._draft.get("concepts", number, OutlineNode)
            mentions = (Mention(e.start, e.end, self._target(e.url, number)) for e in node.links)
            others = tuple(each for each in mentions if each.target != number)
            self._draft.put("concepts", number, replace(node.concept, mentions=others))
            self.counts.update({"facts": len(node.concept.facts), "cross links": len(others)})

    def adopt(self, finding: Finding, page_text: str) -> None:
        """Add a finding to the graph, unless its quote or its concepts are no longer there."""
        name, start, taxonomy = finding.child, page_text.find(finding.quote), self._taxonomy
        parent = finding.parent and taxonomy.equivalent(finding.parent)
        child = taxonomy.equivalent(name)
        has_gone = start < 0 if finding.quote else name.url and child is None
        if has_gone or (finding.parent and parent is None):
            self.counts["outdated findings"] += 1
            return
        if child is None:
            child, span = taxonomy.add(name), (start, start + len(finding.quote))
            facts = (Fact("definition", finding.quote, page_of(name.url), span),) * bool(name.url)
            topic = Concept(name=name.text, kind="topic", url=name.url, facts=facts)
            self._draft.put("concepts", child, topic)
        if isinstance(parent, int) and parent != child:
            self._connect(Edge(parent, child, name.text, page_of(name.url)))

    def write_edges(self) -> None:
        for number, edge in enumerate(self._taxonomy.edges):
            self._draft.put("edges", number, edge)
        self.counts.update(
            pages=len(self._places), concepts=len(self._taxonomy), edges=len(self._taxonomy.edges)
        )

    def _connect(self, edge: Edge) -> None:
        self.counts["edges that would close a cycle"] += not self._taxonomy.connect(edge)

    def _target(self, url: str, otherwise: int) -> int:
        page, _, anchor = url.partition("#")
        places = self._places.get(page) or self._places.get(self._sitemap.resolve(page))
        return places.get(anchor, places[""]) if places else otherwise
