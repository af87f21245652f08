"""Interactive pages, with a row of controls for each level of difficulty."""

import json
from html import escape
from typing import NamedTuple

from rollouts.envs.assignments.web.browser import Gesture
from synth.assignments.order import AssignmentDraft, AssignmentOrder
from synth.assignments.web import COLOURS, web_draft

ROW_HEIGHT, ROW_PITCH, GAP = 40, 56, 8

_STYLE = f"""\
body * {{ position: absolute; box-sizing: border-box; height: {ROW_HEIGHT}px; margin: 0; padding: 0;
  border: 0; outline: 0; font: 14px/{ROW_HEIGHT}px sans-serif; color: black; text-align: center;
  white-space: nowrap; overflow: hidden }}"""
_LOOK = (
    f"The page is white. Each element is {ROW_HEIGHT} high, with no border, outline or padding, "
    f"and has one centred line of black sans-serif text, 14px on a line height of {ROW_HEIGHT}px."
)


class PagePart(NamedTuple):
    tag: str
    width: int
    text: str = ""


class Widget(NamedTuple):
    name: str
    parts: list[PagePart]
    behaviour: str
    script: str
    """JavaScript, which sees the parts as `a`, `b` and so on, and `facts` under that name."""
    facts: object
    uses: list[tuple[int, str | None]]
    """The test gestures: a part's index, and the text to type there or None for a click."""


def _counter(order: AssignmentOrder, names: list[str]) -> Widget:
    step, steps = order.rng.randint(2, 9), order.rng.randint(2, 4)
    return Widget(
        "counter",
        [PagePart("button", 60, "Less"), PagePart("div", 100, "0"), PagePart("button", 60, "More")],
        f"The buttons change the number by {step}, but never below 0 or above {step * steps}.",
        "const add = (n) => b.textContent = Math.min(facts[1], Math.max(0, +b.textContent + n));"
        "a.onclick = () => add(-facts[0]); c.onclick = () => add(facts[0]);",
        [step, step * steps],
        [(0, None), *[(2, None)] * (steps + 1), (0, None)],
    )


def _toggle(order: AssignmentOrder, names: list[str]) -> Widget:
    return Widget(
        "toggle",
        [PagePart("button", 80, "Show"), PagePart("div", 300)],
        f"Show puts “{names[0]}” in the div and becomes Hide, which undoes both.",
        "a.onclick = () => { const on = !b.textContent;"
        "b.textContent = on ? facts : ''; a.textContent = on ? 'Hide' : 'Show' };",
        names[0],
        [(0, None)] * 3,
    )


def _tabs(order: AssignmentOrder, names: list[str]) -> Widget:
    buttons = [PagePart("button", 40, each) for each in "ABC"]
    return Widget(
        "tabs",
        [*buttons, PagePart("div", 280, names[0])],
        f"A, B and C put “{names[0]}”, “{names[1]}” and “{names[2]}” in the div.",
        "[a, b, c].forEach((tab, n) => tab.onclick = () => d.textContent = facts[n]);",
        names[:3],
        [(each, None) for each in (*order.rng.sample([1, 2], 2), 0)],
    )


def _search(order: AssignmentOrder, names: list[str]) -> Widget:
    listed = ", ".join(f"“{each}”" for each in names)
    queries = [order.rng.choice(names)[1:4].upper(), order.rng.choice("aeio"), "zzq"]
    return Widget(
        "search",
        [PagePart("input", 200), PagePart("div", 140, f"{len(names)} found")],
        f"As one types, the div counts which of {listed} contain the text, in any letter case.",
        "a.oninput = () => b.textContent = facts.filter("
        "(name) => name.toLowerCase().includes(a.value.toLowerCase())).length + ' found';",
        names,
        [(0, each) for each in queries],
    )


def _basket(order: AssignmentOrder, names: list[str]) -> Widget:
    one, other = order.rng.sample(["ink", "tea", "map", "key", "pen"], 2)
    return Widget(
        "basket",
        [PagePart("input", 160), PagePart("button", 60, "Add"), PagePart("div", 140, "Items: 0")],
        "Add empties the input. The div counts the different texts that were added, if not empty.",
        "const items = new Set(); b.onclick = () => {"
        "if (a.value) items.add(a.value); a.value = ''; c.textContent = 'Items: ' + items.size };",
        None,
        [(1, None), *(use for each in (one, one, other) for use in ((0, each), (1, None)))],
    )


def _price(order: AssignmentOrder, names: list[str]) -> Widget:
    price, rng = order.rng.randint(3, 19), order.rng
    return Widget(
        "price",
        [PagePart("input", 120), PagePart("div", 200, "Total: ?")],
        f"As one types a whole number, the ? becomes {price} times that. Other text undoes it.",
        "a.oninput = () => b.textContent = 'Total: ' + "
        "(/^[0-9]+$/.test(a.value) ? a.value * facts : '?');",
        price,
        [(0, str(rng.randint(2, 99))), (0, "4x"), (0, str(rng.randint(100, 999)))],
    )


_WIDGETS = [_counter, _toggle, _tabs, _search, _basket, _price]


def write_page(order: AssignmentOrder) -> AssignmentDraft:
    rng, (title, *others) = order.rng, (subjects := order.subjects(6))
    names = [each.name for each in others]
    widgets = [each(order, names) for each in rng.sample(_WIDGETS, order.difficulty)]
    heading = Widget("heading", [PagePart("div", 400, title.name)], "", "", None, [])
    design, body, checks = [_LOOK], [], {}
    for row, widget in enumerate([heading, *widgets]):
        top, left, centres = 14 + row * ROW_PITCH, rng.randrange(10, 50, 2), []
        design.append(f"\nThe {widget.name}, with its top at {top}:")
        for letter, (tag, width, text) in zip("abcd", widget.parts, strict=False):
            fill, says = rng.choice(COLOURS), f", that says “{text}”" * bool(text)
            design.append(f"- {tag}, left {left}, width {width}, background {fill}{says}")
            style = f"left: {left}px; top: {top}px; width: {width}px; background: {fill}"
            end = "" if tag == "input" else f"{escape(text)}</{tag}>"
            body.append(f'<{tag} id="{letter}{row}" style="{style}">{end}')
            centres.append((left + width // 2, top + ROW_HEIGHT // 2))
            left += width + GAP
        if widget.uses:
            design.append(widget.behaviour)
            body.append(_script(widget, row))
            checks[widget.name] = [
                Gesture("click" if text is None else "type", *centres[part], text or "")
                for part, text in widget.uses
            ]
    reference = f"<!doctype html><style>{_STYLE}</style><body>{''.join(body)}"
    return web_draft("page", design, reference, checks, subjects)


def _script(widget: Widget, row: int) -> str:
    facts = json.dumps(widget.facts).replace("<", "\\u003c")
    parts = f"[...'abcd'].map((letter) => document.getElementById(letter + {row}))"
    return f"<script>{{ const facts = {facts}, [a, b, c, d] = {parts}; {widget.script} }}</script>"
