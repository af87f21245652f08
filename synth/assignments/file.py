"""Writes a file of generated assignments, with its bundles in a folder beside it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

from rollouts.durable import replacing
from rollouts.envs.bundles import bundles_beside, write_bundle
from rollouts.envs.rows import FORMS, AssignmentType
from rollouts.errors import InputError
from rollouts.report.progress import Progress
from synth.assignments.generator import Generator, graph_subjects
from synth.site import Part
from synth.tasks.file import Written

MAX_REPEATS = 500
"""In a row. It is where a generator counts as having no more to give."""


class Request(NamedTuple):
    out: Path
    tasks: int
    seed: int
    types: Mapping[AssignmentType, float]
    difficulty: int | None
    forms: Sequence[str]
    graph: Path | None
    part: Part


def write_assignments(asked: Request, progress: Progress) -> Written:
    """No task is there twice, and the file appears only when it is whole."""
    subjects, chance = graph_subjects(asked.graph, asked.part), Random(asked.seed)
    weights, tasks, names = dict(asked.types), Counter[str](), set[str]()
    generators = {}
    for kind in weights:
        forms = [each for each in asked.forms if each in FORMS[kind]]
        generators[kind] = Generator(kind, asked.difficulty, forms, subjects, asked.part.is_eval)
    try:
        with replacing(asked.out) as partial, partial.open("w", encoding="utf-8") as file:
            while weights and len(names) < asked.tasks:
                [kind] = chance.choices(list(weights), list(weights.values()))
                draws = (generators[kind].draw(chance.getrandbits(63)) for _ in range(MAX_REPEATS))
                if not (made := next((each for each in draws if each.task.id not in names), None)):
                    del weights[kind]
                    continue
                write_bundle(bundles_beside(asked.out), made.bundle)
                file.write(f"{made.task.row}\n")
                names.add(made.task.id)
                tasks[kind] += 1
                progress.activity = f"writing task {len(names):,} of {asked.tasks:,}"
                progress.keep_alive()
    except OSError as error:
        raise InputError(f"{error.filename or asked.out}: {error.strerror}.") from error
    ran_out = [str(each) for each in asked.types if each not in weights]
    return Written(asked.tasks, dict(tasks), 0, {}, ran_out, [], {})
