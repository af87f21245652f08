"""Finds what a site calls itself, from its pages' titles. Where the crawl began plays no part."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from synth.web.urls import origin_of

LEAST_PAGES = 3

_SEPARATOR = re.compile(r" (?:[|·»—–-]|::) ")  # noqa: RUF001
_INDEX = re.compile(r"(.*/)(?:index\.\w+)?")
_GREETING = re.compile(r"^welcome(?: to)?\b|\bhome(?: ?page)?$|!$", re.IGNORECASE)
_NO_NAME = re.compile(r"(?:index|contents|main page|directory listing)\b", re.IGNORECASE)


def site_names(titles: Mapping[str, str]) -> dict[str, str]:
    """The name of each page's site, by URL. It is empty if the titles give none.

    A site is all that is under a topmost index page. Its name is the part that most of its titles
    begin or end with, or else the title of that index page.
    """
    homes = {found[1]: title for url, title in titles.items() if (found := _INDEX.fullmatch(url))}
    sites: dict[str, list[str]] = defaultdict(list)
    for url in titles:
        folders = (url[: slash.end()] for slash in re.finditer("/", url))
        sites[next(filter(homes.__contains__, folders), origin_of(url))].append(url)
    names: dict[str, str] = {}
    for home, urls in sites.items():
        name = _shared_part([titles[each] for each in urls]) or _own_name(homes.get(home, ""))
        names |= dict.fromkeys(urls, name)
    return names


def _shared_part(titles: list[str]) -> str:
    parted = [parts for title in titles if len(parts := _SEPARATOR.split(title)) > 1]
    ends = Counter(end for parts in parted for end in dict.fromkeys((parts[-1], parts[0])))
    least = max(LEAST_PAGES, len(titles) / 2)
    return next((part for part, count in ends.most_common(1) if count >= least), "")


def _own_name(title: str) -> str:
    parts = (_GREETING.sub("", each).strip() for each in _SEPARATOR.split(title))
    return next((each for each in parts if each and not _NO_NAME.match(each)), "")
