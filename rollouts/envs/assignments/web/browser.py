"""Shows a reference and a candidate to Chromium, in a sandbox with no network."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from rollouts.envs.assignments.programs import failure_of, run_program, source_of
from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.protocol import PathError, Sandbox, SandboxError

WIDTH, HEIGHT = 480, 360

Form = Literal["svg", "page", "webgl"]
_HERE = Path(__file__).parent


class Gesture(NamedTuple):
    kind: Literal["click", "type", "hover", "press", "resize"]
    x: int = 0
    y: int = 0
    text: str = ""


class PageState(Struct):
    layout: dict[str, Any]
    picture: bytes


class PageCapture(Struct):
    states: list[PageState] = []
    """The initial state, then the state after each gesture."""
    faults: list[str] = []
    has_drawn: bool = False


async def visit_both(
    grading: GradingSandboxes, form: Form, gestures: list[Gesture], reference: str, candidate: str
) -> tuple[PageCapture, PageCapture]:
    job = {
        **{"chromium": grading.config.chromium, "guard": source_of(_HERE / "guard.js")},
        **{"width": WIDTH, "height": HEIGHT, "is_webgl": form == "webgl"},
        "media_type": f"{'image/svg+xml' if form == 'svg' else 'text/html'}; charset=utf-8",
        "is_pictured": form != "page",
        **{"actions": gestures, "reference": reference, "candidate": candidate},
    }
    return await grading.use(partial(_capture, job))


async def _capture(job: object, sandbox: Sandbox) -> tuple[PageCapture, PageCapture]:
    outcome = await run_program(sandbox, _HERE / "capture.py", job)
    try:
        reference = msgspec.json.decode(await sandbox.read("reference.json"), type=PageCapture)
    except PathError:
        raise failure_of(outcome) from None
    if reference.faults:
        raise SandboxError(f"the reference page fails: {reference.faults[0]}")
    try:
        return reference, msgspec.json.decode(
            await sandbox.read("candidate.json"), type=PageCapture
        )
    except PathError:
        return reference, PageCapture(
            faults=["it ends the browser, or passes a limit on time or size"]
        )


async def browser_problem(grading: GradingSandboxes) -> str | None:
    is_here = grading.config.kind == "embedded"
    if not (find_spec("PIL") and (find_spec("playwright") or not is_here)):
        return "web tasks need an extra. Run `pip install 'rollover[web]'`"
    page = "<script>new OffscreenCanvas(1, 1).getContext('webgl').flush()</script>"
    try:
        await visit_both(grading, "webgl", [], page, "")
    except SandboxError as error:
        return (
            f"web tasks need Chromium in the sandbox ({error}). Install it, as with `apt install "
            "chromium`, or give its path in sandbox.chromium"
        )
    return None
