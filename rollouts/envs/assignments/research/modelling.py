"""Improving a regression model on a data set, from a baseline toward the floor that noise sets."""

from collections.abc import Sequence
from math import log
from statistics import fmean
from typing import NamedTuple

import msgspec

from rollouts.envs.assignments.protocol import AssignmentBundle, AssignmentResources, Tool
from rollouts.envs.assignments.research.submissions import Submissions, SubmissionState
from rollouts.sandbox.tools import for_programming

LEAST_GAIN = 0.9
"""Reward starts below this fraction of the baseline's error, so mere luck earns nothing."""
NEAR_FLOOR = 1.2
"""Full reward is at this multiple of the true function's error, which no fit quite reaches."""
_WORST_RESIDUAL = 1e9


class Table(NamedTuple):
    rows: list[list[float]]
    targets: list[float]


class ModellingBrief(AssignmentBundle, frozen=True, kw_only=True):
    submissions: int
    train: Table
    public: Table
    hidden: Table
    baseline_error: float
    """The baseline's error on the hidden rows. `floor_error` is measured on them too."""
    floor_error: float


def squared_error(predictions: Sequence[float], targets: Sequence[float]) -> float:
    pairs = zip(predictions, targets, strict=True)
    return fmean(min(abs(one - other), _WORST_RESIDUAL) ** 2 for one, other in pairs)


def reward_of(error: float, baseline_error: float, floor_error: float) -> float:
    """The fraction of the way from the baseline's error to the floor, on a log scale."""
    start, goal = LEAST_GAIN * baseline_error, NEAR_FLOOR * floor_error
    return max(0.0, log(start / max(error, goal)) / log(start / goal))


class Modelling:
    def __init__(self, brief: ModellingBrief, resources: AssignmentResources) -> None:
        self._brief, self._workspace = brief, resources.workspace
        self._work = Submissions(resources, "predict", SubmissionState(brief.submissions))
        self.snapshot, self.restore = self._work.snapshot, self._work.restore

    def tools(self) -> Sequence[Tool]:
        return [*for_programming(self._workspace), self.submit]

    async def submit(self) -> str:
        """Hand in solution.py as it is now, and see its error on the public test rows."""
        await self._work.submit()
        if isinstance(error := await self._error(self._brief.public), str):
            return self._work.with_budget(f"It fails: {error}")
        return self._work.with_budget(f"Its mean squared error on the public rows is {error:.4g}.")

    async def grade(self) -> float:
        brief = self._brief
        if isinstance(error := await self._error(brief.hidden), str):
            return 0.0
        return reward_of(error, brief.baseline_error, brief.floor_error)

    async def _error(self, test: Table) -> float | str:
        """The submitted solution's mean squared error, or a message that says why it failed."""
        if (answer := await self._work.run([[*self._brief.train, test.rows]])).fault:
            return answer.fault
        try:
            return squared_error(msgspec.convert(answer.results[0], list[float]), test.targets)
        except (msgspec.ValidationError, ValueError):
            return "predict must return one number for each test row"
