"""Generates SVG drawing tasks. Difficulty adds shapes, and shapes that react to hovering."""

from html import escape
from random import Random

from rollouts.envs.assignments.web.browser import HEIGHT, WIDTH, Gesture
from synth.assignments.order import AssignmentDraft, AssignmentOrder
from synth.assignments.web import COLOURS, web_draft

_CENTRES = [(x, y) for x in (60, 180, 300, 420) for y in (55, 155, 255)]


def write_drawing(order: AssignmentOrder) -> AssignmentDraft:
    rng, [subject] = order.rng, order.subjects(1)
    design = ["It is an emblem on no background, which scales with the window. Draw only these:"]
    elements, rules, checks = [], [], {}
    for number, centre in enumerate(rng.sample(_CENTRES, 2 + 2 * order.difficulty), 1):
        x, y = (each + rng.randint(-8, 8) for each in centre)
        (words, element), (fill, other) = _shape(rng, x, y), rng.sample(COLOURS, 2)
        design.append(f"{number}. {words}, filled with {fill}.")
        elements.append(f'<{element} id="s{number}" fill="{fill}"/>')
        if number < order.difficulty:
            design[-1] += f" While the pointer is over it, it is {other}."
            rules.append(f"#s{number}:hover {{ fill: {other} }}")
            checks[f"shape {number}"] = [Gesture("hover", x, y), Gesture("hover", 1, HEIGHT - 1)]
    size = rng.randint(16, 24)
    design.append(
        f"Last, the text “{subject.name}” in black sans-serif of size {size}, with the middle of "
        "its baseline at (240, 340)."
    )
    checks["scaling"] = [Gesture("resize", WIDTH * 3 // 2, HEIGHT * 3 // 2)]
    reference = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}">'
        f"<style>{' '.join(rules)}</style>{''.join(elements)}"
        f'<text x="240" y="340" text-anchor="middle" font-family="sans-serif" font-size="{size}">'
        f"{escape(subject.name)}</text></svg>"
    )
    return web_draft("svg", design, reference, checks, [subject])


def _shape(rng: Random, x: int, y: int) -> tuple[str, str]:
    """A random shape: its description for the prompt, and the start of its SVG element."""
    a, b, at = rng.randint(20, 48), rng.randint(16, 40), f"centred on ({x}, {y})"
    box = f'rect x="{x - a}" y="{y - b}" width="{2 * a}" height="{2 * b}"'
    size = f"{2 * a} wide and {2 * b} high"
    return rng.choice(
        [
            (f"A circle of radius {b}, {at}", f'circle cx="{x}" cy="{y}" r="{b}"'),
            (f"An ellipse, {size}, {at}", f'ellipse cx="{x}" cy="{y}" rx="{a}" ry="{b}"'),
            (f"A rect, {size}, {at}", box),
            (f"A rect, {size}, with corners of radius 10, {at}", f'{box} rx="10"'),
            (
                f"A polygon: a diamond, {size}, {at}",
                f'polygon points="{x - a},{y} {x},{y - b} {x + a},{y} {x},{y + b}"',
            ),
            (
                f"A polygon: an isosceles triangle that points up, in a box {size}, {at}",
                f'polygon points="{x - a},{y + b} {x},{y - b} {x + a},{y + b}"',
            ),
        ]
    )
