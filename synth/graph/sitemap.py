"""Decides which visited pages make up a site, and the parent of each page."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

from synth.graph.outline import Boilerplate
from synth.web.crawl import Visit
from synth.web.fetch import FetchOutcome
from synth.web.hosts import MAX_REDIRECTS
from synth.web.pages import Summary, checksum_of
from synth.web.urls import origin_of

BOILERPLATE_SHARE = 0.7
LEAST_CONTENTS = 3
LABEL_PAGES = 5
"""A heading on this many pages, such as "Examples", names no concept."""


class Sitemap:
    def __init__(self, visits: Iterable[Visit], seeds: Sequence[str]) -> None:
        self._summaries: dict[str, Summary] = {}
        self._aliases: dict[str, str] = {}
        for visit in visits:
            if visit.summary:
                self._summaries[visit.url] = visit.summary
            elif visit.outcome is FetchOutcome.REDIRECTED:
                self._aliases[visit.url] = visit.detail
        self._depths: dict[str, int] = {}
        self._found_on: dict[str, str] = {}
        self._walk(seeds)
        self._merge_copies()
        self.pages = [
            url
            for url in self._depths
            if url not in self._aliases and self._summaries[url].is_indexable
        ]
        """The URLs of the site's pages, nearest to the seeds first."""

    def resolve(self, url: str) -> str:
        for _ in range(MAX_REDIRECTS + 2):
            url = self._aliases.get(url, url)
        return url

    @cached_property
    def boilerplate(self) -> dict[str, Boilerplate]:
        """Each origin's boilerplate. Pages with one title count once, as they may be versions."""
        sites: dict[str, dict[str, Summary]] = defaultdict(dict)
        for url in self.pages:
            summary = self._summaries[url]
            sites[origin_of(url)][summary.title or url] = summary
        for origin, titled in sites.items():
            if len(titled) == 1:  # the site gives all its pages the same title
                titled |= {e: self._summaries[e] for e in self.pages if origin_of(e) == origin}
        return {origin: _boilerplate(list(titled.values())) for origin, titled in sites.items()}

    def parents(self) -> Iterator[tuple[str, list[tuple[str, str]]]]:
        """For each page, the URLs and link labels of its possible parents, likeliest first.

        The likeliest is the shortest table of contents that lists the page, and that the page links
        back to. If only menus list the page, it is the index page of its folder.
        """
        listings: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for url in self.pages:
            for label, target in self._summaries[url].listed:
                if checksum_of(label) not in self.boilerplate[origin_of(url)].boilerplate:
                    listings[self.resolve(target)].append((url, label))
        kept = set(self.pages)
        for url in filter(self._depths.get, self.pages):
            back = set(map(self.resolve, self._summaries[url].links))
            lists = [each for each in listings[url] if self._is_above(each[0], url)]
            lists.sort(key=lambda e: (e[0] not in back, len(self._summaries[e[0]].listed)))
            folder = self.resolve(url.rstrip("/").rpartition("/")[0] + "/")
            others = (folder, self.resolve(self._found_on[url]))
            yield url, lists + [(each, "") for each in others if each in kept and each != url]

    def _is_above(self, lister: str, url: str) -> bool:
        """Whether `lister` can be the parent. A short list at the same depth is a "see also"."""
        is_short = len(self._summaries[lister].listed) < LEAST_CONTENTS
        return self._depths[lister] + is_short <= self._depths[url]

    def _walk(self, seeds: Sequence[str]) -> None:
        """Find each page's depth. A page that no seed leads to, as from a search, is a root."""
        for roots in chain([seeds], zip(sorted(self._summaries))):
            queue = [e for e in map(self.resolve, roots) if e in self._summaries]
            queue = [each for each in dict.fromkeys(queue) if each not in self._depths]
            self._depths |= dict.fromkeys(queue, 0)
            for url in queue:
                for link in self._summaries[url].links:
                    link = self.resolve(link) if link in self._aliases else link
                    if link in self._summaries and link not in self._depths:
                        self._depths[link], self._found_on[link] = self._depths[url] + 1, url
                        queue.append(link)

    def _merge_copies(self) -> None:
        """Alias duplicates. A canonical URL needs the same title, as some sites give all one."""
        firsts: dict[str, str] = {}
        for url in self._depths:
            summary = self._summaries[url]
            preferred = self.resolve(summary.canonical or url)
            other = self._summaries.get(preferred)
            if preferred != url and other and other.title == summary.title and other.is_indexable:
                self._aliases[url] = preferred
            elif summary.is_indexable and firsts.setdefault(summary.digest, url) != url:
                self._aliases[url] = firsts[summary.digest]
            if url in self._aliases and not self._depths[url]:
                self._depths[self.resolve(url)] = 0


def _boilerplate(pages: list[Summary]) -> Boilerplate:
    edges = Counter(chain.from_iterable(page.edges for page in pages))
    labels = Counter(chain.from_iterable(page.labels for page in pages))
    least = max(LABEL_PAGES, BOILERPLATE_SHARE * len(pages))
    return Boilerplate(
        frozenset(mark for mark, count in edges.items() if count >= least),
        frozenset(mark for mark, count in labels.items() if count >= LABEL_PAGES),
    )
