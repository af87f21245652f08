"""Generates regression tasks. Difficulty adds terms, irrelevant features and training outliers."""

from collections.abc import Callable
from math import sin
from random import Random

import numpy as np

from rollouts.envs.assignments.research.modelling import ModellingBrief, Table, squared_error
from rollouts.envs.assignments.research.submissions import CPU_SECONDS
from synth.assignments.order import AssignmentDraft, AssignmentOrder

TRAIN_ROWS, PUBLIC_ROWS, HIDDEN_ROWS = 500, 200, 500
SUBMISSIONS = 5
NOISE = 0.2
OUTLIERS_FROM = 3

_TERMS: list[Callable[[float, float], float]] = [
    lambda a, b: a * b,
    lambda a, b: a * a,
    lambda a, b: 2 * abs(a),
    lambda a, b: 1.5 * sin(2 * a),
    lambda a, b: 1.5 * sin(3 * a),
    lambda a, b: 3.0 * (a > 0.5),
    lambda a, b: b * (a > 0) * 1.5,
]
_BASELINE = '''\
import numpy as np


def predict(train_rows, train_targets, test_rows):
    """Linear least squares."""
    train, test = (np.c_[rows, np.ones(len(rows))] for rows in (train_rows, test_rows))
    return test @ np.linalg.lstsq(train, train_targets, rcond=None)[0]
'''
_PROMPT = """\
train.csv has {rows} rows of {features} features and a target, y. solution.py has a baseline \
model, whose mean squared error is about {error:.2g}. Improve on it.

`predict(train_rows, train_targets, test_rows)` gets lists, and returns a number for each test \
row. It may use numpy, and {seconds} s of CPU time. Hand solution.py in with `submit`, at most \
{submissions} times. Your last submission is graded on hidden rows: the baseline earns 0, and an \
error near that of the noise in the data earns 1. When you are done, reply without a tool call."""


def write_modelling(order: AssignmentOrder) -> AssignmentDraft:
    rng, level = order.rng, order.difficulty
    features = 2 + 2 * level
    truth = _function(rng, features, terms=1 + level)

    def table(count: int, outlier_share: float = 0.0) -> Table:
        rows = [[round(rng.uniform(-2, 2), 3) for _ in range(features)] for _ in range(count)]
        spreads = (6.0 if rng.random() < outlier_share else NOISE for _ in rows)
        pairs = zip(rows, spreads, strict=True)
        return Table(rows, [round(rng.gauss(truth(row), spread), 3) for row, spread in pairs])

    train = table(TRAIN_ROWS, 0.02 * level * (level >= OUTLIERS_FROM))
    public, hidden = table(PUBLIC_ROWS), table(HIDDEN_ROWS)
    header = ",".join([*(f"x{number}" for number in range(features)), "y"])
    lines = (",".join(map(str, [*row, target])) for row, target in zip(*train, strict=True))
    brief = ModellingBrief(
        files={"train.csv": "\n".join([header, *lines, ""]), "solution.py": _BASELINE},
        submissions=SUBMISSIONS,
        train=train,
        public=public,
        hidden=hidden,
        baseline_error=_linear_error(hidden, hidden),  # no linear model does better
        floor_error=round(squared_error(list(map(truth, hidden.rows)), hidden.targets), 6),
    )
    prompt = _PROMPT.format(
        rows=TRAIN_ROWS,
        features=features,
        error=_linear_error(train, public),
        seconds=CPU_SECONDS,
        submissions=SUBMISSIONS,
    )
    return AssignmentDraft(prompt, brief)


def _function(rng: Random, features: int, terms: int) -> Callable[[list[float]], float]:
    slopes = [rng.uniform(-1, 1) * (rng.random() < 0.5) for _ in range(features)]
    parts = [
        (rng.uniform(0.7, 1.5) * rng.choice([-1, 1]), term, rng.sample(range(features), 2))
        for term in rng.sample(_TERMS, terms)
    ]

    def truth(row: list[float]) -> float:
        line = sum(slope * value for slope, value in zip(slopes, row, strict=True))
        return line + sum(weight * term(row[a], row[b]) for weight, term, (a, b) in parts)

    return truth


def _linear_error(train: Table, test: Table) -> float:
    fitted, tried = (np.c_[each.rows, np.ones(len(each.rows))] for each in (train, test))
    predictions = tried @ np.linalg.lstsq(fitted, train.targets, rcond=None)[0]
    return round(squared_error(predictions.tolist(), test.targets), 6)
