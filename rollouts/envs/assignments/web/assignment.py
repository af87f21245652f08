"""The web assignment. One file leaves the workspace, and the reference's source never enters."""

import asyncio
import re
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from rollouts.envs.assignments.protocol import AssignmentBundle, AssignmentResources, Tool
from rollouts.envs.assignments.web import likeness
from rollouts.envs.assignments.web.browser import Form, Gesture, PageCapture, visit_both
from rollouts.envs.assignments.web.layout import items_in
from rollouts.sandbox.protocol import PathError
from rollouts.sandbox.tools import for_programming

MAX_SOURCE_BYTES = 16_000
SPARE_ITEMS = 20
"""Elements allowed beyond twice the reference's count. More would suggest a traced picture."""

_NO_ICON = re.compile(r"""<link [^<>]*href=["']data:;?,?["'][^<>]*>""")
"""The usual way to declare no favicon. It is removed, or it would count as loading a picture."""


class WebBrief(AssignmentBundle, frozen=True, kw_only=True):
    form: Form
    reference: str
    checks: dict[str, list[Gesture]]
    """The gestures of each named check. All checks are played in order, on one page."""
    proof: str | None = None
    """The check that must pass, as only it tells a real solution from a static picture."""

    @property
    def path(self) -> str:
        return "image.svg" if self.form == "svg" else "index.html"


class Review(NamedTuple):
    fault: str = ""
    structure: float = 0.0
    pixels: float = 0.0
    checks: dict[str, bool] = {}  # noqa: RUF012

    @property
    def reward(self) -> float:
        behaviour = fmean(self.checks.values() or [0])
        return self.structure * self.pixels * (1 + 2 * behaviour) / 3


class Web:
    def __init__(self, brief: WebBrief, resources: AssignmentResources) -> None:
        self._brief, (self._workspace, self._grading) = brief, resources

    def tools(self) -> Sequence[Tool]:
        return [*for_programming(self._workspace), self.preview]

    async def preview(self) -> str:
        """See how your file would be graded. It saves yours.png and reference.png."""
        visits = await self._visit()
        pictures = zip(("reference.png", "yours.png"), visits, strict=True)
        sandbox = await self._workspace.sandbox()
        await sandbox.write({name: e.states[0].picture for name, e in pictures if e.states})
        if (review := await asyncio.to_thread(review_of, self._brief, *visits)).fault:
            return f"It earns 0: {review.fault}."
        failing = ", ".join(name for name, passes in review.checks.items() if not passes)
        return (
            f"Structure {review.structure:.2f}, pixels {review.pixels:.2f}, failing behaviour: "
            f"{failing or 'none'}. That earns {review.reward:.2f}."
        )

    def snapshot(self) -> None:
        """The workspace is its whole state."""

    def restore(self, snapshot: bytes) -> None:
        """It takes none."""

    async def grade(self) -> float:
        try:
            visits = await self._visit()
        except PathError:
            return 0.0
        return (await asyncio.to_thread(review_of, self._brief, *visits)).reward

    async def _visit(self) -> tuple[PageCapture, PageCapture]:
        brief = self._brief
        source = _NO_ICON.sub("", await self._workspace.text(brief.path, MAX_SOURCE_BYTES))
        gestures = [gesture for each in brief.checks.values() for gesture in each]
        return await visit_both(self._grading, brief.form, gestures, brief.reference, source)


def review_of(brief: WebBrief, reference: PageCapture, visit: PageCapture) -> Review:
    if visit.faults:
        return Review(visit.faults[0])
    if reference.has_drawn and not visit.has_drawn:
        return Review("it draws nothing with WebGL")
    items, wanted = ([items_in(e.layout) for e in each.states] for each in (visit, reference))
    if any(each.kind == "parsererror" for each in items[0]):
        return Review("it is not well-formed XML")
    if max(map(len, items)) > 2 * len(wanted[0]) + SPARE_ITEMS:
        return Review("it has far more elements than were asked for")
    pictures, models = (
        [likeness.picture_of(e.picture) for e in each.states if e.picture]
        for each in (visit, reference)
    )
    checks, start = {}, 0
    for name, gestures in brief.checks.items():
        span, start = slice(start, start + len(gestures) + 1), start + len(gestures)
        if brief.form == "page":
            checks[name] = likeness.texts_change_alike(items[span], wanted[span])
        else:
            checks[name] = likeness.pictures_change_alike(pictures[span], models[span])
    if brief.proof and not checks[brief.proof]:
        return Review(f"its {brief.proof} is wrong, so it could be a mere picture")
    structure = likeness.structure(items[0], wanted[0])
    return Review("", structure, likeness.pixels(pictures[0], models[0]), checks)
