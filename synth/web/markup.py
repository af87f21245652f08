"""Reads HTML into blocks: headings, terms, paragraphs, list items, table rows and code.

It goes by HTML's own elements, and by no site's class names.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from urllib.parse import unquote

from selectolax.lexbor import LexborHTMLParser, LexborNode

from synth.web.content import own_content
from synth.web.pages import Block, BlockKind, Link, Page, Summary, summarize
from synth.web.urls import canonical

_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_BREAKS = {
    *("p", "div", "section", "article", "blockquote", "ul", "ol", "dl", "table", "caption", "br"),
    *("hr", "figure", "figcaption", "details", "summary", "header", "aside", "address", "center"),
    *("tr", "td", "th", "li", "dd", "dt", "form", *_HEADINGS),
}
_LAYOUT = "table, pre, ul, dl, h1, h2, h3"
"""A table row that contains one of these elements is page layout, not data."""
_SPACE = re.compile(r"[\s\u200b]+")
_EDIT = re.compile(r" ?\[ ?edit[^]]{0,20}\]$", re.IGNORECASE)
_PERMALINK = re.compile(r"\W{0,2}|\[(source|edit|src)\]", re.IGNORECASE)


def read_page(url: str, html: str, robots_header: str = "") -> tuple[Page, Summary]:
    tree = LexborHTMLParser(html)
    base = canonical(_attribute(tree, "base[href]", "href"), url) or url
    rules = f"{robots_header},{_attribute(tree, 'meta[name=robots i]', 'content')}".lower()
    told = set(re.split(r"[\s,]+", re.sub(r"[\w-]+: *[\w-]+", "", rules)))
    links = [] if told & {"nofollow", "none"} else list(_followable(tree, base))
    declared = _attribute(tree, "link[rel=canonical i]", "href")
    title = tree.css_first("title")
    heading = _SPACE.sub(" ", title.text()).strip() if title else ""
    root = own_content(tree)
    page = Page(url, heading, _Reader(base).read(root) if root else ())
    preferred = canonical(declared, base) if declared else None
    return page, summarize(page, links, preferred, not told & {"noindex", "none"})


def _attribute(tree: LexborHTMLParser, selector: str, name: str) -> str:
    node = tree.css_first(selector)
    return (node and node.attrs.get(name)) or ""


def _followable(tree: LexborHTMLParser, base: str) -> Iterator[str]:
    refresh = _attribute(tree, "meta[http-equiv=refresh i]", "content")
    addresses = re.findall(r"url\s*=\s*['\"]?([^'\"]+)", refresh, re.IGNORECASE)
    for node in tree.css("a[href]:not([rel~=nofollow]), area[href], frame[src]"):
        addresses.append(node.attrs.get("href") or node.attrs.get("src") or "")
    return filter(None, (canonical(each.partition("#")[0], base) for each in addresses))


class _Reader:
    def __init__(self, base: str) -> None:
        self._base = base
        self._blocks: list[Block] = []
        self._text = ""
        self._links: list[Link] = []
        self._anchors: list[str] = []
        self._kind: BlockKind = "text"
        self._depth = 0
        self._is_one_line = False  # within a heading, a term or a row

    def read(self, root: LexborNode) -> tuple[Block, ...]:
        """Walk the tree with an explicit stack, as pages can nest past the recursion limit."""
        stack: list[tuple[LexborNode, Callable[[], None] | None]] = []
        node = root.child
        while node or stack:
            if node is None:
                node, leave = stack.pop()
                if leave:
                    leave()
            elif node.is_text_node:
                self._write(node.text_content or "")
            elif node.tag == "pre" and not self._is_one_line:
                self._code(node)
            elif node.is_element_node:
                stack.append((node, self._enter(node)))
                node = node.child
                continue
            node = node.next
        self._end_block()
        return tuple(self._blocks)

    def _enter(self, node: LexborNode) -> Callable[[], None] | None:
        """Start an element, and return the callback to run at its end, if any."""
        tag = node.tag or ""
        leave = self._open_block(node, tag) if tag in _BREAKS else None
        if anchor := node.id or (tag == "a" and node.attrs.get("name")):
            self._anchors.append(anchor)
        if tag == "a" and (address := node.attrs.get("href")) is not None:
            return partial(self._end_link, address, len(self._blocks), len(self._text))
        return leave

    def _open_block(self, node: LexborNode, tag: str) -> Callable[[], None] | None:
        if self._is_one_line:
            breaks_term = (tag, self._kind) == ("br", "term")
            is_next_term = breaks_term and self._text.count("(") <= self._text.count(")")
            self._write(" | " if (tag in ("td", "th") or is_next_term) and self._text else " ")
            return None
        self._end_block()
        if tag == "dd":
            self._depth += 1
            return self._end_definition
        if tag in _HEADINGS or tag == "dt" or (tag == "tr" and not node.css_first(_LAYOUT)):
            self._is_one_line = True
            self._kind = "heading" if tag in _HEADINGS else "term" if tag == "dt" else "row"
            return partial(self._end_line, _HEADINGS.get(tag))
        if tag == "li":
            self._kind = "item"
            return self._end_line
        return self._end_block

    def _write(self, text: str) -> None:
        text = _SPACE.sub(" ", text)
        self._text += text.lstrip(" ") if self._text[-1:] in ("", " ") else text

    def _code(self, node: LexborNode) -> None:
        self._end_block()
        for each in node.css("br"):
            each.insert_before("\n")
        if text := node.text().strip("\n").rstrip():
            self._blocks.append(Block("code", text, self._depth))

    def _end_link(self, address: str, block: int, start: int) -> None:
        if block < len(self._blocks):  # the link contains whole blocks, as a card does
            return
        label = self._text[start:]
        path, _, anchor = address.partition("#")
        if _PERMALINK.fullmatch(label.strip()) and self._kind in ("heading", "term"):
            self._text = self._text[:start]
        elif label.strip() and (url := canonical(path, self._base)):
            start, end = start + label.startswith(" "), start + len(label.rstrip())
            self._links.append(Link(start, end, f"{url}#{unquote(anchor)}" if anchor else url))

    def _end_definition(self) -> None:
        self._end_block()
        self._depth -= 1

    def _end_line(self, level: int | None = None) -> None:
        self._end_block(level)
        self._is_one_line, self._kind = False, "text"

    def _end_block(self, level: int | None = None) -> None:
        """Finish the block. If it has no text, its anchors carry over to the next block."""
        if not (text := self._text.rstrip()):
            return
        kind, linked = self._kind, sum(link.end - link.start for link in self._links)
        is_linked = linked > 0.4 * len(text) or (linked and not self._links[0].start)
        if kind == "term" and is_linked and not self._anchors:  # a table of contents
            kind = "item"
        if kind == "heading" and (edit := _EDIT.search(text)) and edit.start():
            text, self._links = text[: edit.start()], []
        if kind == "heading" and self._depth:
            kind, level = "text", None
        anchors, links = tuple(self._anchors), tuple(self._links)
        self._blocks.append(Block(kind, text, level or self._depth, anchors, links))
        self._text, self._links, self._anchors, self._kind = "", [], [], "text"
