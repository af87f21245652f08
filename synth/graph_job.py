"""From sites and seed concepts to a stored graph: crawl, build, grow, export."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Struct

from rollouts.base.errors import RunError
from synth.endpoint import Endpoint, ModelOptions
from synth.graph.build import Explore, build_graph
from synth.graph.concepts import Name
from synth.graph.export import export_graph
from synth.graph.growth import Growth, by_model, by_structure
from synth.graph.store import Crawls, GraphStore
from synth.site import Site
from synth.web.crawl import Crawl, CrawlCounts, Limits, Visit
from synth.web.hosts import Fetch
from synth.web.scope import Scope
from synth.web.searx import search_web


class CrawlPlan(Struct, frozen=True, kw_only=True):
    urls: tuple[str, ...] = ()
    concepts: tuple[str, ...] = ()
    limits: Limits = Limits()
    search_url: str | None = None
    model: ModelOptions | None = None


@dataclass
class CrawlReport:
    crawl: CrawlCounts
    graph: Counter[str] = field(default_factory=Counter)
    growth: Counter[str] = field(default_factory=Counter)
    model: Counter[str] = field(default_factory=Counter)


@dataclass
class GraphJob:
    store: GraphStore
    plan: CrawlPlan
    scope: Scope
    fetch: Fetch
    explore: Explore
    show: Callable[[str], None] = lambda _: None

    async def run(self) -> CrawlReport:
        store, plan, before = self.store, self.plan, self.store.crawls()
        seeds = list(dict.fromkeys([*before.seeds, *plan.urls]))
        store.set_crawls(Crawls(before.finished, seeds))
        crawl = Crawl(before.finished, store, self.fetch, self.scope, plan.limits, self._show_crawl)
        await crawl.walk(plan.urls)
        if crawl.tally.pages and not crawl.tally.limits:  # an unlinked page may have gone
            visits = store.all("visits", Visit)
            await crawl.walk([e.url for e in visits if e.summary], follow=False)
        report = CrawlReport(crawl.tally)
        if crawl.tally.pages or not plan.urls:
            await self._build(report)
            if plan.concepts or plan.model:
                await self._grow(crawl, report)
            self.show("writing Parquet")
            export_graph(store)
        store.set_crawls(Crawls(before.finished + ("max_seconds" not in crawl.tally.limits), seeds))
        if not report.graph["pages"]:
            visits_made = ", ".join(f"{n} {name}" for name, n in crawl.tally.outcomes.items())
            problems = "".join(f" {url}: {text}." for url, text in crawl.tally.problems.items())
            hint = problems or " JavaScript is not run."
            raise RunError(f"no page with text was found ({visits_made or 'no visit'}).{hint}")
        return report

    async def _build(self, report: CrawlReport) -> None:
        self.show("building the graph")
        report.graph = await build_graph(self.store, self.explore)

    async def _grow(self, crawl: Crawl, report: CrawlReport) -> None:
        plan, site = self.plan, Site(self.store.graph())
        endpoint = plan.model and Endpoint(plan.model, self.store.folder)
        roots = [e for n, e in enumerate(site.graph.concepts) if site.graph.parent[n] is None]
        seeds = list(map(Name, plan.concepts)) or [Name(each.name, each.url) for each in roots]
        growth = Growth(seeds, by_model(endpoint) if endpoint else by_structure)
        while growth.leads:
            self.show(f"exploring {len(growth.leads):,} concepts")
            if plan.search_url:
                pages = crawl.tally.pages
                for lead in growth.leads:
                    await crawl.walk(await search_web(plan.search_url, lead.query), follow=False)
                if crawl.tally.pages > pages:
                    await self._build(report)
                    site = Site(self.store.graph())
            await growth.explore(site)
        self.store.add_findings(growth.findings)
        await self._build(report)
        report.growth, report.model = growth.counts, endpoint.counts if endpoint else Counter()

    def _show_crawl(self, tally: CrawlCounts) -> None:
        self.show(f"crawling, with {tally.pages:,} pages so far")
