"""The structural explorer: a page's concepts, from its headings and its lists of definitions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

import msgspec
from msgspec import Struct

from synth.graph.concepts import Concept, ConceptKind, Fact
from synth.graph.quantities import IN_PROSE, PARAMETERS, quantities
from synth.web.pages import Block, Link, Page

MAX_NAME_CHARS = 100
DEFINITION_WORDS = 3
MAX_QUANTITIES = 30
OPENING_BLOCKS = 4
"""How many opening blocks count. A version or default further down is seldom the page's own."""

_CALLOUTS = {"note", "tip", "warning", "caution", "important", "see also", "contents"}
_NUMBERING = re.compile(
    r"^(?:(?:Chapter|Part|Appendix|Section) \w+[.:]|(?:[A-Z]|\d+)(?:\.\d+)+\.?|\d+\.) "
)
_SUBTITLE = re.compile(r"^([a-z_][\w.]*) [—–-]+ .*")  # noqa: RUF001
_CALLED = re.compile(r"(?:[\w.]+ \**)*([\w.:]+)\(.*\).*")
_ASIDE = re.compile(r"[\w ]{1,20}: |.{0,40}\bin version \d")
_TERM_RANK = 10


class Boilerplate(Struct, frozen=True):
    """Checksums of the blocks and of the labels that recur across a site's pages."""

    boilerplate: frozenset[int] = frozenset()
    labels: frozenset[int] = frozenset()


class OutlineNode(Struct, frozen=True, array_like=True):
    concept: Concept
    parent: int | None
    """The parent's index in the same outline. The first node is the page itself."""
    anchors: list[str]
    links: list[Link]


@dataclass
class _Part:
    name: str
    kind: ConceptKind
    rank: int
    parent: int | None = None
    anchor: str = ""
    anchors: list[str] = field(default_factory=list)
    blocks: list[tuple[int, Block]] = field(default_factory=list)
    """Each block, with its offset in the page's text."""


def outline_encoded(pages: list[bytes], boilerplate: Boilerplate) -> bytes:
    """Run `outline` on several pages, with msgpack in and out for use across processes."""
    decoded = (msgspec.msgpack.decode(each, type=Page) for each in pages)
    return msgspec.msgpack.encode([outline(page, boilerplate) for page in decoded])


def outline(page: Page, boilerplate: Boilerplate) -> list[OutlineNode]:
    offsets = accumulate((len(block.text) + 1 for block in page.blocks), initial=0)
    placed = [each for each in zip(offsets, page.blocks, strict=False) if _is_own(each[1], page)]
    title = _title(page, [block for _, block in placed], boilerplate)
    parts, stack = [_Part(_heading_name(title.text) or page.url, "page", 0)], [0]
    for place, (offset, block) in enumerate(placed):
        if block is title or _is_boilerplate(block, boilerplate):
            parts[0].anchors += block.anchors
            continue
        is_synonym = _is_synonym(block, parts[stack[-1]])
        is_heading = block.kind == "heading" and block.text.lower() not in _CALLOUTS
        rank = block.level if is_heading else _TERM_RANK + block.level * (block.kind != "heading")
        while parts[stack[-1]].rank >= rank and not is_synonym:
            stack.pop()
        following = placed[place + 1][1] if place + 1 < len(placed) else None
        if not is_synonym and (name := _name(block, following, parts[stack[-1]], boilerplate)):
            is_section = is_heading and not _CALLED.fullmatch(block.text[:1000])
            kind: ConceptKind = "section" if is_section else "term"
            parts.append(_Part(name, kind, rank, stack[-1], _own_anchor(block, name)))
            stack.append(len(parts) - 1)
            if is_section:
                parts[-1].anchors += block.anchors
                continue
        parts[stack[-1]].anchors += block.anchors
        parts[stack[-1]].blocks.append((offset, block))
    return [_node(part, page.url) for part in parts]


def _is_own(block: Block, page: Page) -> bool:
    """False for an entry of the page's own table of contents, which only repeats the outline."""
    return not (
        block.kind == "item"
        and any(not e.start and e.url.startswith(f"{page.url}#") for e in block.links)
        and block.links[0].end == len(block.text)
    )


def _is_synonym(block: Block, part: _Part) -> bool:
    """Whether a block is a further term in a row of terms that share one definition."""
    is_beside = block.kind == "term" and part.rank == _TERM_RANK + block.level
    return is_beside and part.blocks[-1][1].kind == "term"


def _is_boilerplate(block: Block, boilerplate: Boilerplate) -> bool:
    is_banner = block.kind == "heading" and block.level == 1
    can_be = is_banner or block.kind in ("text", "item", "row")
    return can_be and block.mark in boilerplate.boilerplate


def _title(page: Page, blocks: list[Block], boilerplate: Boilerplate) -> Block:
    """The page's title: its first heading, unless that is a site banner or comes after prose."""
    own = [each for each in blocks if each.mark not in boilerplate.boilerplate]
    for block in own:
        if block.kind == "heading" and (block.mark not in boilerplate.labels or block.level == 1):
            return block
        if block.kind == "text" and len(block.text) > 80:
            break
    untitled = Block("heading", re.split(r" [|·»] ", page.title)[0])
    return next((each for each in own if (each.kind, each.level) == ("heading", 1)), untitled)


def _name(block: Block, following: Block | None, parent: _Part, boilerplate: Boilerplate) -> str:
    """The name of the concept that a block begins, or "" if it begins none."""
    if block.is_label and block.mark in boilerplate.labels:
        return ""
    if block.kind == "heading" and _CALLED.fullmatch(block.text[:1000]):
        return _term_name(block)
    if block.kind == "heading":
        return "" if block.text.lower() in _CALLOUTS else _heading_name(block.text)
    if block.kind != "term" or following is None:
        return ""
    is_field = parent.kind == "term" or (
        following.kind != "term" and len(following.text.split()) <= DEFINITION_WORDS
    )
    return "" if is_field and not block.anchors else _term_name(block)


def _heading_name(text: str) -> str:
    return _SUBTITLE.sub(r"\1", _NUMBERING.sub("", text))[:MAX_NAME_CHARS].strip()


def _term_name(block: Block) -> str:
    """A term's name. An API member's anchor often has the full name that its text shortens."""
    called = _CALLED.fullmatch(block.text[:1000])
    name = called[1] if called else re.sub(r"(?<=\S) (\(.*\)|= .*)$", "", block.text).rstrip(":")
    words = set(re.findall(r"\w+", name))
    for anchor in block.anchors:
        if re.fullmatch(r"[^\W\d]\w*(\.\w+)+", anchor) and anchor.rpartition(".")[2] in words:
            return re.sub(r"^\w\.", "", anchor)
        if re.fullmatch(rf"(class|exception|struct|type) {re.escape(anchor)}", name):
            return anchor
    return name if len(name) <= MAX_NAME_CHARS else ""


def _own_anchor(block: Block, name: str) -> str:
    named = (each for each in block.anchors if each.endswith(name))
    return next(named, block.anchors[0] if block.anchors else "")


def _node(part: _Part, url: str) -> OutlineNode:
    text, links = "", []
    for place, (_, block) in enumerate(part.blocks):
        before = part.blocks[place - 1][1] if place else None
        is_field = before and before.kind == "term" and block.kind == "text"
        if is_field and part.rank != _TERM_RANK + block.level - 1:
            text = text.removesuffix(":") + ": "
        elif before:
            text += "\n"
        links += [Link(len(text) + e.start, len(text) + e.end, e.url) for e in block.links]
        text += block.text
    concept = Concept(
        name=part.name,
        kind=part.kind,
        url=f"{url}#{part.anchor}" if part.anchor else url,
        text=text,
        facts=(*_facts(part, url), *_quantities(part, text, url)),
    )
    return OutlineNode(concept, part.parent, part.anchors, links)


def _facts(part: _Part, url: str) -> Iterator[Fact]:
    is_defined = False
    for offset, block in part.blocks:
        span = (offset, offset + len(block.text))
        if block.kind == "code" and block.text.lstrip().startswith(">>> "):
            yield Fact("example", block.text, url, span)
        elif block.kind == "text" and not is_defined and _can_define(block.text):
            is_defined = True
            yield Fact("definition", block.text, url, span)


def _quantities(part: _Part, text: str, url: str) -> Iterator[Fact]:
    """The part's quantities. Text under a heading is skipped, as it may be about other things."""
    blocks = [*part.blocks[:1], *takewhile(lambda e: e[1].kind != "heading", part.blocks[1:])]
    own = "\n".join(block.text for _, block in blocks)
    opening = "\n".join(block.text for _, block in blocks[:OPENING_BLOCKS])
    for quantity in quantities(text)[:MAX_QUANTITIES] if part.kind != "section" else ():
        forms = (quantity.text, quantity.text.replace(": ", "\n", 1))  # a field is two blocks
        within = opening if part.kind == "page" and quantity.attribute in IN_PROSE else own
        stated = next((each for each in forms if each in within), None)
        if stated and (quantity.attribute != PARAMETERS or part.kind == "term"):
            first = stated.partition("\n")[0]
            start = next(at + e.text.find(first) for at, e in blocks if first in e.text)
            yield Fact("quantity", stated, url, (start, start + len(stated)))


def _can_define(text: str) -> bool:
    return len(text.split()) >= DEFINITION_WORDS and not _ASIDE.match(text)
