"""Extracts the visible elements from Chromium's DOM snapshot of a page."""

from collections.abc import Iterator
from typing import Any, NamedTuple

_SHAPES = {"rect", "circle", "ellipse", "line", "polygon", "polyline", "path", "text", "use"}
_CONTROLS = {"button", "input", "textarea", "select", "canvas", "parsererror"}
_UNPAINTED = ("rgba(0, 0, 0, 0)", "rgb(255, 255, 255)")


class Item(NamedTuple):
    kind: str
    """A shape's or a control's tag, or else "box"."""
    box: tuple[float, ...]
    """Left, top, width and height."""
    text: str


def items_in(snapshot: dict[str, Any]) -> list[Item]:
    """The visible items, without wrappers. Text belongs to its nearest painted ancestor, if any."""
    strings, document = snapshot["strings"], snapshot["documents"][0]
    nodes, layout = document["nodes"], document["layout"]
    tags, parents = [strings[each].lower() for each in nodes["nodeName"]], nodes["parentIndex"]
    typed = zip(nodes["inputValue"]["index"], nodes["inputValue"]["value"], strict=True)
    values = {node: strings[value] for node, value in typed if value >= 0}
    boxes: dict[int, tuple[float, ...]] = {}
    texts: dict[int, str] = {}
    solid: set[int] = set()
    faded: set[int] = set()
    for node, styles, box, text in zip(
        *(layout[each] for each in ("nodeIndex", "styles", "bounds", "text")), strict=True
    ):
        if not styles:
            continue
        display, visibility, opacity, background = (strings[each] for each in styles)
        line = list(_lineage(node, parents))
        if opacity == "0":
            faded.add(node)
        if visibility != "visible" or faded.intersection(line) or not (box[2] or box[3]):
            continue
        if text >= 0:
            owners = [e for e in line if e in solid] or [e for e in line if e in boxes]
            for owner in owners[:1]:
                texts[owner] = texts.get(owner, "") + strings[text]
        elif (is_named := tags[node] in _SHAPES | _CONTROLS) or display != "inline":
            boxes[node] = tuple(box)
            if is_named or not (background in _UNPAINTED or tags[node] in ("html", "body")):
                solid.add(node)
                texts[node] = values.get(node, "")
    return [
        Item(tags[n] if tags[n] in _SHAPES | _CONTROLS else "box", boxes[n], " ".join(text.split()))
        for n, text in texts.items()
    ]


def _lineage(node: int, parents: list[int]) -> Iterator[int]:
    while node >= 0:
        yield node
        node = parents[node]
