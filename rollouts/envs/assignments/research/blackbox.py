"""Replicating a program on lists of integers, which can only be queried."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from msgspec import Struct

from rollouts.envs.assignments.protocol import (
    AssignmentBundle,
    AssignmentResources,
    Tool,
    ToolError,
)
from rollouts.envs.assignments.research.submissions import Submissions, SubmissionState
from rollouts.sandbox.tools import for_programming

VALUES = range(1000)
MAX_LENGTH = 12

STAGES: dict[str, Callable[[list[int]], list[int]]] = {
    "sort": sorted,
    "reverse": lambda values: values[::-1],
    "rotate": lambda values: values[1:] + values[:1],
    "by last digit": lambda values: sorted(values, key=lambda each: each % 10),
    "evens first": lambda values: sorted(values, key=lambda each: each % 2),
    "running sum": lambda values: list(accumulate(values)),
    "running maximum": lambda values: list(accumulate(values, max)),
    "differences": lambda values: [b - a for a, b in pairwise([0, *values])],
    "add position": lambda values: [each + place for place, each in enumerate(values)],
    "every other": lambda values: values[::2],
    "first four": lambda values: values[:4],
}


class Rule(Struct, frozen=True):
    factor: int
    offset: int
    modulus: int | None = None

    def __call__(self, value: int) -> int:
        line = self.factor * value + self.offset
        return line % self.modulus if self.modulus else line


class Program(Struct, frozen=True):
    """Maps each value by the rule for its remainder (None drops it), then applies the stages."""

    rules: tuple[Rule | None, ...]
    stages: tuple[str, ...]

    def __call__(self, values: list[int]) -> list[int]:
        values = [rule(each) for each in values if (rule := self.rules[each % len(self.rules)])]
        for name in self.stages:
            values = STAGES[name](values)
        return values


class BlackBoxBrief(AssignmentBundle, frozen=True, kw_only=True):
    program: Program
    queries: int
    submissions: int
    public: list[list[int]]
    hidden: list[list[int]]


class BlackBox:
    def __init__(self, brief: BlackBoxBrief, resources: AssignmentResources) -> None:
        self._brief, self._workspace = brief, resources.workspace
        self._work = Submissions(
            resources, "solve", SubmissionState(brief.submissions, brief.queries)
        )
        self.snapshot, self.restore = self._work.snapshot, self._work.restore

    def tools(self) -> Sequence[Tool]:
        return [*for_programming(self._workspace), self.query, self.submit]

    async def query(self, values: list[int]) -> str:
        """See what the black box returns for one list."""
        progress = self._work.progress
        if len(values) > MAX_LENGTH or not all(each in VALUES for each in values):
            raise ToolError(f"it takes up to {MAX_LENGTH} integers from 0 to {VALUES[-1]}")
        if not progress.queries_left:
            raise ToolError("no query is left")
        progress.queries_left -= 1
        return f"{self._brief.program(values)}\nQueries left: {progress.queries_left}."

    async def submit(self) -> str:
        """Hand in solution.py as it is now, and see how it does on the public cases."""
        await self._work.submit()
        cases = self._brief.public
        if (answer := await self._work.run([[each] for each in cases])).fault:
            return self._work.with_budget(f"It fails: {answer.fault}")
        wrong = self._wrong(cases, answer.results)
        lines = [f"It passes {len(cases) - len(wrong)} of {len(cases)} public cases."]
        for case, given in wrong[:1]:
            lines.append(f"For {case} it gives {given!r:.200}, not {self._brief.program(case)}.")
        return self._work.with_budget(" ".join(lines))

    async def grade(self) -> float:
        cases = self._brief.hidden
        answer = await self._work.run([[each] for each in cases])
        return 0.0 if answer.fault else 1 - len(self._wrong(cases, answer.results)) / len(cases)

    def _wrong(self, cases: list[list[int]], results: list[Any]) -> list[tuple[list[int], Any]]:
        tried = zip(cases, results, strict=True)
        return [(case, given) for case, given in tried if given != self._brief.program(case)]
