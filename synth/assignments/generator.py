"""Turns a type, a difficulty and a seed into a task's row and its bundle."""

from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

import msgspec

from rollouts.base.errors import InputError
from rollouts.base.seeds import derive_seed
from rollouts.config.schema import Config
from rollouts.config.sources.synthesized import AssignmentSource
from rollouts.tasks.bundles import bundle_name
from rollouts.types.synthesized import FORMS, AssignmentType
from rollouts.types.tasks import Task
from synth.assignments.assistant import fewest_calls, write_assistant
from synth.assignments.blackbox import write_blackbox
from synth.assignments.drawing import write_drawing
from synth.assignments.kernel import OPERATORS, write_kernel
from synth.assignments.modelling import write_modelling
from synth.assignments.order import AssignmentDraft, AssignmentOrder, Subject, subjects_of
from synth.assignments.page import write_page
from synth.assignments.scene import write_scene
from synth.graph.concepts import Graph
from synth.graph.store import read_graph
from synth.site import Site, Split

DEFAULT_DIFFICULTY = 2
EVAL_ONE_IN = 8
"""One task in this many is for evaluation, chosen by content as two seeds can give one task."""

_WRITERS: dict[str, Callable[[AssignmentOrder], AssignmentDraft]] = {
    **dict.fromkeys(OPERATORS, write_kernel),
    "office": write_assistant,
    "blackbox": write_blackbox,
    "modelling": write_modelling,
    "svg": write_drawing,
    "page": write_page,
    "webgl": write_scene,
}


class Generated(NamedTuple):
    task: Task
    bundle: bytes


class Generator:
    def __init__(
        self,
        kind: AssignmentType,
        difficulty: int | None = None,
        forms: Sequence[str] = (),
        subjects: Sequence[Subject] = (),
        is_eval: bool = False,
    ) -> None:
        self._kind, self._subjects, self._is_eval = kind, subjects, is_eval
        level = self._difficulty = difficulty or DEFAULT_DIFFICULTY
        usual = [e for e in FORMS[kind] if e not in OPERATORS or OPERATORS[e].level <= level]
        self._forms = forms or usual

    def draw(self, seed: int) -> Generated:
        rng = Random(derive_seed(seed, self._kind, self._difficulty))
        form = rng.choice(self._forms)
        while True:
            draft = _WRITERS[form](AssignmentOrder(form, self._difficulty, rng, self._subjects))
            bundle = msgspec.json.encode(draft.brief)
            if (int(bundle_name(bundle), 16) % EVAL_ONE_IN == 0) == self._is_eval:
                break
        name = f"{self._kind}-{bundle_name(bundle):.12}"
        row = {
            **{"id": name, "type": self._kind, "form": form, "difficulty": self._difficulty},
            "prompt": draft.prompt,
            "sources": sorted({each.url for each in draft.subjects if each.url}),
            "bundle": bundle_name(bundle),
        }
        topic = f"{form} at difficulty {self._difficulty}"
        return Generated(Task(name, msgspec.json.encode(row).decode(), topic), bundle)


def graph_subjects(
    graph: Path | str | None, part: Split, read: Callable[[Path], Graph] = read_graph
) -> list[Subject]:
    if graph is None:
        return []
    if subjects := subjects_of(Site(read(Path(graph))), part):
        return subjects
    raise InputError(f"{graph}: has no concept with a short name and a definition. Crawl more.")


class SourceGenerator:
    """Generates the assignments of one `[[tasks]]` entry that has a `type`."""

    def __init__(self, config: Config, number: int, read: Callable[[Path], Graph]) -> None:
        source = config.tasks[number]
        assert isinstance(source, AssignmentSource)
        subjects = graph_subjects(source.graph, Split(source.held_out, source.eval), read)
        self._generator = Generator(
            source.type, source.difficulty, source.forms, subjects, source.eval
        )
        calls = fewest_calls(source.difficulty or DEFAULT_DIFFICULTY)
        turns = config.sampling.max_turns or calls
        notice = (
            f"A task of {source.name} needs over {calls:,} tool calls, and sampling.max_turns is "
            f"{turns:,}. An episode that is cut short earns what it has done by then."
        )
        self.notices = [notice] * (source.type == "assistant" and calls > turns)

    async def task(self, seed: int) -> tuple[Task, bytes]:
        return self._generator.draw(seed)
