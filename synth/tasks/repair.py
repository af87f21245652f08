"""Writes code repair tasks, by putting a bug in a line that a documented example executes.

The prompt shows one statement that goes wrong. The page's other examples are the hidden tests. One
with a different expected output must fail too, or hard-coding the shown output would pass.
"""

import asyncio
import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import msgspec

from rollouts.envs.synthesized.repair import RepairBundle
from rollouts.sandbox.python import VERSION, Module, installed, run_sessions
from rollouts.types.synthesized import SynthesizedRow
from synth.site import Site
from synth.tasks.examples import DocExample, Examples, try_examples
from synth.tasks.gates import Gate, require
from synth.tasks.mutations import mutations
from synth.tasks.writer import TaskDraft, TaskOrder, sources, spoken

MAX_PROMPT_CHARS = 1500

_REPORTS = (
    "{Home} has this example under {name}:\n\n{example}\n\nWith my copy of {path}, I get this "
    "instead:\n\n{got}\n\nCan you find the bug and fix it?",
    "Something is wrong in {path}. I tried this example from {home}, under {name}:"
    "\n\n{example}\n\nFor me, the last statement gives:\n\n{got}\n\nWould you repair it?",
)


class _Failure(NamedTuple):
    test: DocExample
    place: int
    got: str | None


class RepairWriter:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._pages: dict[str, list[int]] = {}
        for number in range(len(site.graph.concepts)):
            self._pages.setdefault(site.page(number), []).append(number)
        self._examples = cache(self._try_page)
        self._source = cache(lambda path: installed(path).read_text(errors="replace"))
        self._mutations = cache(lambda path: mutations(self._source(path)))

    def subjects(self) -> Iterable[int]:
        concepts = enumerate(self._site.graph.concepts)
        return (n for n, each in concepts if any(fact.kind == "example" for fact in each.facts))

    async def write(self, order: TaskOrder) -> TaskDraft:
        return await asyncio.to_thread(self._write, order)

    def _try_page(self, url: str) -> Examples:
        return try_examples([(n, self._site.graph.concepts[n]) for n in self._pages[url]])

    def _write(self, order: TaskOrder) -> TaskDraft:
        examples, packages = self._examples(self._site.page(order.subject))
        path, number = self._place(order, examples)
        tests = [each for each in examples if any(file == path for file, _ in each.lines)]
        lines, sessions = self._source(path).split("\n"), tuple(each.session for each in tests)

        def changed(line: str) -> Module:
            return Module(path, "\n".join([*lines[: number - 1], line, *lines[number:]]))

        def failures(line: str) -> list[_Failure]:
            outputs = run_sessions(sessions, packages, changed(line)).outputs
            return [
                _Failure(test, place, got)
                for test, each in zip(tests, outputs, strict=True)
                for place, got in enumerate(each)
                if got != test.outputs[place]
            ]

        right, wrong = lines[number - 1], order.rng.choice(self._mutations(path)[number])
        prompt = self._prompt(order, path, _to_show(failures(wrong), order.subject))
        require(right.strip() not in prompt, Gate.ANSWER_IN_PROMPT)
        require(all(map(failures, _evasions(right))), Gate.UNNOTICED)
        row = SynthesizedRow(
            type="repair",
            prompt=prompt,
            answer=right.strip(),
            sources=sources(self._site, [order.subject]),
            form="line",
            clues=(f"{path}:{number}",),
        )
        repair_bundle = RepairBundle(
            VERSION, changed(wrong), packages, sessions, [e.outputs for e in tests]
        )
        return TaskDraft(row, msgspec.json.encode(repair_bundle))

    def _place(self, order: TaskOrder, examples: list[DocExample]) -> tuple[str, int]:
        """Pick a line to mutate. Lines have their own held-out split, as concepts share lines."""
        lines = {line for each in examples if each.concept == order.subject for line in each.lines}
        places = [
            (path, number)
            for path, number in sorted(lines)
            if number in self._mutations(path) and order.part.holds(f"{path}:{number}")
        ]
        require(places, Gate.NO_MATERIAL)
        return order.rng.choice(places)

    def _prompt(self, order: TaskOrder, path: str, shown: _Failure) -> str:
        home = self._site.home(order.subject)
        prompt = order.rng.choice(_REPORTS).format(
            home=home,
            Home=home[0].upper() + home[1:],
            name=spoken(self._site, order.subject),
            path=path,
            example=_as_typed(shown.test, shown.place),
            got=(shown.got or "").rstrip() or "(no output)",
        )
        require(len(prompt) <= MAX_PROMPT_CHARS, Gate.NO_MATERIAL)
        return prompt


def _to_show(failures: list[_Failure], subject: int) -> _Failure:
    require(
        all(e.got is not None and "it took too long" not in e.got for e in failures),
        Gate.NO_MATERIAL,
    )
    own = [each for each in failures if each.test.concept == subject]
    wanted = {each.test.outputs[each.place] for each in failures}
    require(own and len(wanted) > 1, Gate.UNNOTICED)
    # A module that cannot even be imported makes for a misleading report.
    require(not any((each.got or "").startswith("NameError") for each in own), Gate.NO_MATERIAL)
    return own[0]


def _evasions(line: str) -> list[str]:
    """Replacements that would disable the line without fixing it."""
    indent, code = line[: len(line) - len(line.lstrip())], line.strip()
    if branch := re.match(r"(if|elif|while)\b", code):
        return [f"{indent}{branch[1]} {each}:" for each in ("False", "True")]
    return [f"{indent}pass"]


def _as_typed(example: DocExample, last: int) -> str:
    typed = []
    for source, output in zip(
        example.session.statements[: last + 1], example.outputs, strict=False
    ):
        typed.append(">>> " + source.rstrip().replace("\n", "\n... ") + "\n" + (output or ""))
    return "".join(typed).rstrip()
