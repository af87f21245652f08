"""Runs a page's Python examples, to learn which pass and which lines they execute."""

import doctest
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from rollouts.sandbox.python import Session, run_sessions
from synth.graph.concepts import Concept

_SEED = "__import__('random').seed(0)\n"


class DocExample(NamedTuple):
    concept: int
    session: Session
    outputs: list[str | None]
    lines: set[tuple[str, int]]
    """The lines that the example executes in the modules that it imports, as (path, number)."""


class Examples(NamedTuple):
    holding: list[DocExample]
    packages: tuple[str, ...]


def try_examples(page: Sequence[tuple[int, Concept]]) -> Examples:
    """Run the examples of a page's concepts, blocking. The first concept is the page itself."""
    shown = list(_sessions(page))
    traced = run_sessions([session for _, session, _ in shown], None, is_traced=True)
    holding = []
    for (number, session, wanted), outputs, lines in zip(shown, *traced[:2], strict=True):
        if all(map(_agrees, wanted, outputs)) and any(outputs):
            imports = "\n".join([*session.setup, *session.statements])
            modules = set(re.findall(r"(?m)^(?:from|import) (\w+)", imports))
            own = {e for each in lines for e in each if re.split("[/.]", e[0])[0] in modules}
            holding.append(DocExample(number, session, outputs, own))
    return Examples(holding, traced.packages)


def _sessions(page: Sequence[tuple[int, Concept]]) -> Iterator[tuple[int, Session, list[str]]]:
    """Each example with its expected outputs, plus the imports that examples usually omit."""
    for number, concept in page:
        names = dict.fromkeys([page[0][1].name, concept.name.partition(".")[0]])
        setup = tuple(
            statement
            for name in names
            if re.fullmatch(r"[a-z]\w*(\.\w+)*", name, re.ASCII)
            for statement in (f"from {name} import *\n", f"import {name}\n")
        )
        setup += (_SEED,) * ("random" in f"{setup} {concept.text}")
        for fact in concept.facts:
            with suppress(ValueError):  # it only looks like a session
                steps = doctest.DocTestParser().get_examples(fact.text * (fact.kind == "example"))
                wanted = [step.exc_msg or step.want for step in steps]
                if steps:
                    yield number, Session(setup, tuple(step.source for step in steps)), wanted


def _agrees(wanted: str, output: str | None) -> bool:
    flags = doctest.NORMALIZE_WHITESPACE
    return output is not None and doctest.OutputChecker().check_output(wanted, output, flags)
