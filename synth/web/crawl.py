"""A breadth-first crawl. What it finds does not depend on which reply is quickest.

Each visit is stored with the number of its crawl. An interrupted crawl resumes by replaying its
visits from the store, and a later crawl uses conditional requests to find the pages that changed.
"""

import asyncio
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from synth.web.fetch import FetchOutcome, FetchReply, FetchRequest, PageVersion
from synth.web.hosts import MAX_REDIRECTS, Fetch, WebHost
from synth.web.pages import Summary
from synth.web.scope import Scope
from synth.web.urls import origin_of

WINDOW = 32
"""The most visits that are in flight or waiting for an earlier one to finish."""
MAX_ALIKE = 100
"""The most pages of one shape whose links are followed, since a calendar has endless pages."""
URLS_PER_PAGE = 5
"""A crawl tries at most this many URLs for each of `max_pages`, as some URLs yield no page."""
POLITE_RATE = 1.0

_FINE = (FetchOutcome.FETCHED, FetchOutcome.UNCHANGED)
_NO_PAGE = re.compile(
    r"\.(png|jpe?g|gif|svg|ico|webp|pdf|epub|zip|t?gz|bz2|xz|whl|deb|exe|dmg|mp[34]|css)$", re.I
)


class Limits(Struct, frozen=True, kw_only=True):
    max_pages: int = 10_000
    max_depth: int = 50
    max_seconds: float | None = None
    max_page_bytes: int = 10_000_000
    timeout_s: float = 20.0
    rate: float | None = None
    """Requests a second to each host. By default `POLITE_RATE`, and no limit on loopback."""


class Visit(Struct, frozen=True):
    url: str
    crawl: int
    outcome: FetchOutcome
    detail: str = ""
    version: PageVersion = PageVersion()
    summary: Summary | None = None
    """None if the URL has no page. A failed visit keeps the previous visit's summary."""


class Archive(Protocol):
    def visit(self, url: str) -> Visit | None: ...

    def record(self, visit: Visit, page: bytes) -> None: ...


@dataclass
class CrawlCounts:
    pages: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    limits: set[str] = field(default_factory=set)
    """The limits that were reached, by their names in `Limits`."""
    problems: dict[str, str] = field(default_factory=dict)
    """What went wrong with each starting URL that could not be read."""


class _QueuedUrl(NamedTuple):
    url: str
    depth: int
    redirects: int = 0


@dataclass
class Crawl:
    number: int
    archive: Archive
    fetch: Fetch
    scope: Scope
    limits: Limits
    show: Callable[[CrawlCounts], None] = lambda _: None
    tally: CrawlCounts = field(default_factory=CrawlCounts)

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + (self.limits.max_seconds or float("inf"))
        self._hosts: dict[str, WebHost] = {}
        self._queue: deque[_QueuedUrl] = deque()
        self._seen: set[str] = set()
        self._digests: set[str] = set()
        self._shapes: Counter[str] = Counter()

    async def walk(self, urls: Sequence[str], follow: bool = True) -> None:
        self._add(urls, 0)
        window: deque[tuple[_QueuedUrl, asyncio.Task[Visit]]] = deque()
        try:
            while self._queue or window:
                room = min(WINDOW, self.limits.max_pages - self.tally.pages)
                while self._queue and len(window) < room:
                    queued = self._queue.popleft()
                    window.append((queued, asyncio.create_task(self._visit(queued.url))))
                if not window:
                    return self.tally.limits.add("max_pages")
                left_s = min(self._deadline - time.monotonic(), 1e9)
                done, _ = await asyncio.wait([window[0][1]], timeout=max(0, left_s))
                if not done:
                    return self.tally.limits.add("max_seconds")
                self._take(window.popleft()[0], done.pop().result(), follow)
        finally:
            for _, task in window:
                task.cancel()
            await asyncio.gather(*(task for _, task in window), return_exceptions=True)

    async def _visit(self, url: str) -> Visit:
        old = self.archive.visit(url) or Visit(url, -1, FetchOutcome.MISSING)
        if old.crawl == self.number and old.outcome in (*_FINE, FetchOutcome.REDIRECTED):
            return replace(old, outcome=FetchOutcome.UNCHANGED) if old.summary else old
        request = FetchRequest(url, self.limits.max_page_bytes, self.limits.timeout_s, old.version)
        reply = await self._host(url).get(request)
        visit = self._after(old, reply)
        self.archive.record(visit, reply.body)
        return visit

    def _after(self, old: Visit, reply: FetchReply) -> Visit:
        version = old.version if reply.outcome is FetchOutcome.FAILED else reply.version
        stands = reply.outcome in (FetchOutcome.UNCHANGED, FetchOutcome.FAILED)
        summary = old.summary if stands else reply.summary
        return Visit(old.url, self.number, reply.outcome, reply.detail, version, summary)

    def _host(self, url: str) -> WebHost:
        if (name := origin_of(url).partition("://")[2]) not in self._hosts:
            rate = self.limits.rate or (None if self.scope.is_loopback(url) else POLITE_RATE)
            self._hosts[name] = WebHost(self.fetch, 1 / rate if rate else 0.0)
        return self._hosts[name]

    def _take(self, queued: _QueuedUrl, visit: Visit, follow: bool) -> None:
        tally, summary = self.tally, visit.summary
        tally.outcomes[visit.outcome] += 1
        is_led_on = visit.outcome is FetchOutcome.REDIRECTED and self.scope.holds(visit.detail)
        if is_led_on and queued.redirects < MAX_REDIRECTS:
            self._add([visit.detail], queued.depth, queued.redirects + 1)
        elif follow and not queued.depth and visit.outcome not in _FINE:
            where = " to a host that was not given" * (visit.outcome is FetchOutcome.REDIRECTED)
            detail = f" ({visit.detail})" if visit.detail else ""
            tally.problems[queued.url] = f"{visit.outcome}{where * (not is_led_on)}{detail}"
        if summary and summary.is_indexable and summary.digest in self._digests:
            tally.outcomes["duplicates"] += 1
        elif summary:
            tally.pages += 1
            self._digests.add(summary.digest)
            self._shapes[summary.shape] += 1
            if follow and self._shapes[summary.shape] <= MAX_ALIKE:
                self._add(summary.links, queued.depth + 1)
        self.show(tally)

    def _add(self, urls: Iterable[str], depth: int, redirects: int = 0) -> None:
        for url in urls:
            if url in self._seen or _NO_PAGE.search(url) or not self.scope.holds(url):
                continue
            if depth > self.limits.max_depth:
                self.tally.limits.add("max_depth")
            elif len(self._seen) >= URLS_PER_PAGE * self.limits.max_pages + MAX_REDIRECTS:
                self.tally.limits.add("max_pages")
            else:
                self._seen.add(url)
                (self._queue.appendleft if redirects else self._queue.append)(
                    _QueuedUrl(url, depth, redirects)
                )
