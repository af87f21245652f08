"""The colours and the prompt that SVG, page and WebGL tasks share."""

from collections.abc import Mapping, Sequence

from rollouts.envs.assignments.web.assignment import MAX_SOURCE_BYTES, WebBrief
from rollouts.envs.assignments.web.browser import HEIGHT, WIDTH, Form, Gesture
from synth.assignments.order import AssignmentDraft, Subject

COLOURS = ["#d62728", "#1f77b4", "#2ca02c", "#ff7f0e", "#9467bd", "#17becf", "#e377c2", "#bcbd22"]
"""These differ enough from each other, and from black and white, that none matches another."""

_PROMPT = """\
Write {path}, for a window of {width} by {height} pixels.

{design}

It must be one file of at most {size:,} bytes, which loads nothing and embeds no picture, font or \
frame{more}. It earns 0 if it does, or if it throws. Otherwise it earns by how its elements, its \
pixels and its behaviour match a reference. Use `preview` to see where you stand. When you are \
done, reply without a tool call."""


def web_draft(
    form: Form,
    design: Sequence[str],
    reference: str,
    checks: Mapping[str, list[Gesture]],
    subjects: Sequence[Subject] = (),
    proof: str | None = None,
) -> AssignmentDraft:
    brief = WebBrief(form=form, reference=reference, checks=dict(checks), proof=proof)
    more = (
        ", and draws only triangles, with no texture or scissors"
        if form == "webgl"
        else ", with no canvas"
    )
    sizes = {"width": WIDTH, "height": HEIGHT, "size": MAX_SOURCE_BYTES}
    prompt = _PROMPT.format(path=brief.path, design="\n".join(design), more=more, **sizes)
    return AssignmentDraft(prompt, brief, subjects)
