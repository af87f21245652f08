"""Generates WebGL scene tasks. Difficulty adds solids, zooming and blended colours."""

import json
from itertools import combinations
from pathlib import Path

from rollouts.envs.assignments.programs import source_of
from rollouts.envs.assignments.web.browser import HEIGHT, WIDTH, Gesture
from synth.assignments.order import AssignmentDraft, AssignmentOrder
from synth.assignments.web import COLOURS, web_draft

ZOOM_FROM, BLEND_FROM = 2, 4

_CORNERS = [(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)]
_PLACES = [(0, 0), (-100, 60), (100, -60), (-100, -60), (100, 60)]


def write_scene(order: AssignmentOrder) -> AssignmentDraft:
    rng, is_blended = order.rng, order.difficulty >= BLEND_FROM
    design = [
        "One black WebGL canvas fills it, and shows solid tetrahedra with no lighting. The view is "
        "orthographic, at one pixel to the unit. The origin is in the middle, x goes right, y up, "
        "and z toward the viewer. Each corner below has a colour, which "
        + (
            "blends into the faces that meet there."
            if is_blended
            else "fills the face opposite it."
        )
    ]
    vertices = []
    for x, y in rng.sample(_PLACES, order.difficulty):
        centre, colours = (x, y, rng.randint(-60, 60)), rng.sample(COLOURS, 4)
        corners = [
            tuple(at + side * rng.randint(20, 55) for at, side in zip(centre, each, strict=True))
            for each in _CORNERS
        ]
        design.append("- " + ", ".join(f"{a} {b}" for a, b in zip(corners, colours, strict=True)))
        for face in combinations(range(4), 3):
            tints = (colours[each if is_blended else 6 - sum(face)] for each in face)
            vertices += [
                [*corners[n], *bytes.fromhex(e[1:])] for n, e in zip(face, tints, strict=True)
            ]
    degrees, growth = rng.randrange(15, 45, 5), 1.0
    design.append(
        f"The right arrow key turns the scene by {degrees} degrees about the y axis, so that what "
        "is near moves right. The left arrow key turns it back. Without this, it earns 0."
    )
    keys = {"turning": ["ArrowRight"] * rng.randint(1, 2) + ["ArrowLeft"]}
    if order.difficulty >= ZOOM_FROM:
        growth = rng.choice([1.2, 1.25, 1.5])
        design.append(f"The up and down arrow keys multiply and divide its scale by {growth}.")
        keys = {"zooming": rng.sample(["ArrowUp", "ArrowDown"], 2)} | keys
    checks = {name: [Gesture("press", text=key) for key in each] for name, each in keys.items()}
    facts = {"width": WIDTH, "height": HEIGHT, "degrees": degrees, "growth": growth}
    template = source_of(Path(__file__).with_name("scene.html"))
    reference = template.replace("FACTS", json.dumps(facts | {"vertices": vertices}))
    return web_draft("webgl", design, reference, checks, proof="turning")
