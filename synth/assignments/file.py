"""Writes a file of generated assignments."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

from rollouts.analysis.progress import Progress
from rollouts.types.synthesized import FORMS, AssignmentType
from synth.assignments.generator import Generator, graph_subjects
from synth.output import Written, writing
from synth.site import Split

MAX_REPEATS = 500
"""After this many duplicate tasks in a row, a generator counts as exhausted."""


class AssignmentRequest(NamedTuple):
    out: Path
    tasks: int
    seed: int
    types: Mapping[AssignmentType, float]
    difficulty: int | None
    forms: Sequence[str]
    graph: Path | None
    part: Split


def write_assignments(asked: AssignmentRequest, progress: Progress) -> Written:
    """Write distinct tasks. The file appears only once it is complete."""
    subjects, rng = graph_subjects(asked.graph, asked.part), Random(asked.seed)
    weights, names = dict(asked.types), set[str]()
    generators = {}
    for kind in weights:
        forms = [each for each in asked.forms if each in FORMS[kind]]
        generators[kind] = Generator(kind, asked.difficulty, forms, subjects, asked.part.is_eval)
    with writing(asked, progress) as output:
        while weights and output.has_room:
            [kind] = rng.choices(list(weights), list(weights.values()))
            draws = (generators[kind].draw(rng.getrandbits(63)) for _ in range(MAX_REPEATS))
            if made := next((each for each in draws if each.task.id not in names), None):
                output.add(kind, made.task.row.encode(), made.bundle)
                names.add(made.task.id)
            else:
                del weights[kind]
    ran_out = [str(each) for each in asked.types if each not in weights]
    return Written(asked.tasks, dict(output.tasks), 0, {}, ran_out, [], {})
