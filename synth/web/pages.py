"""A web page as a list of blocks of text. Nothing of its markup is kept."""

import re
import zlib
from collections.abc import Iterable
from hashlib import blake2b
from typing import Literal

from msgspec import Struct

EDGE_BLOCKS = 60
"""How many blocks at each end of a page are searched for boilerplate."""

_DATES = re.compile(
    r"\d+|\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]*"
)

BlockKind = Literal["heading", "term", "text", "item", "row", "code"]


class Link(Struct, frozen=True, array_like=True, gc=False):
    start: int
    end: int
    url: str


class Block(Struct, frozen=True, array_like=True, gc=False):
    kind: BlockKind
    text: str
    level: int = 0
    """A heading's level, from 1 to 6. For other blocks, the nesting depth in definition lists."""
    anchors: tuple[str, ...] = ()
    links: tuple[Link, ...] = ()

    @property
    def mark(self) -> int:
        return checksum_of(self.text)

    @property
    def is_label(self) -> bool:
        """Whether the block could be a generic label, like "Examples", that names no concept."""
        return self.kind == "heading" or (self.kind == "term" and not self.anchors)


class Page(Struct, frozen=True):
    url: str
    title: str
    blocks: tuple[Block, ...]

    @property
    def text(self) -> str:
        """The page's whole text, which the spans of facts index into."""
        return "\n".join(block.text for block in self.blocks)


class Summary(Struct, frozen=True, kw_only=True):
    """What a crawl must know of a page, without its text."""

    title: str
    links: tuple[str, ...]
    """All the links that may be followed, including those in navigation menus."""
    listed: tuple[tuple[str, str], ...]
    """The label and URL of each page that this one lists, as a table of contents does."""
    canonical: str | None
    is_indexable: bool
    digest: str
    shape: str
    """A hash that is equal for pages whose URLs and texts differ only in numbers and dates."""
    edges: tuple[int, ...]
    labels: tuple[int, ...]


def summarize(page: Page, links: Iterable[str], canonical: str | None, indexable: bool) -> Summary:
    blocks, text = page.blocks, page.text
    listed: dict[str, str] = {}
    for block in blocks:
        if block.kind == "item" and block.links and not block.links[0].start:
            first = block.links[0]
            if "#" not in first.url:
                listed.setdefault(first.url, block.text[: first.end])
    words = set(_DATES.sub("", text[:5000].lower()).split())
    return Summary(
        title=page.title,
        links=tuple(dict.fromkeys(links)),
        listed=tuple((label, url) for url, label in listed.items()),
        canonical=canonical,
        is_indexable=indexable and bool(blocks),
        digest=digest(f"{page.title}\n{text}".encode()),
        shape=digest(repr((_DATES.sub("", page.url.partition("?")[0]), sorted(words))).encode()),
        edges=tuple(sorted({e.mark for e in blocks[:EDGE_BLOCKS] + blocks[-EDGE_BLOCKS:]})),
        labels=tuple(sorted({block.mark for block in blocks if block.is_label})),
    )


def checksum_of(text: str) -> int:
    return zlib.crc32(text.encode())


def digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()
