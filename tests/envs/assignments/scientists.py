"""Expert researchers. They know the families, and find out the rest through their tools."""

import json
import re
from itertools import permutations, product
from random import Random

from rollouts.envs.assignments.research.blackbox import STAGES, Program, Rule
from synth.assignments.blackbox import MODULI
from tests.envs.assignments.working import writing
from tests.playing import call

PROBES = [
    [412, 37, 908, 651, 14, 275, 730, 586, 99, 343, 862, 121],
    [5, 998, 640, 313, 77, 202, 459],
]
SOLUTION = """
from itertools import accumulate, pairwise
def solve(v):
    rules = {rules}
    v = [(r[0] * x + r[1]) % (r[2] or 10**9) for x in v if (r := rules[x % len(rules)])]
    {stages}
    return v
"""
CODE = {
    "sort": "sorted(v)",
    "reverse": "v[::-1]",
    "rotate": "v[1:] + v[:1]",
    "by last digit": "sorted(v, key=lambda x: x % 10)",
    "evens first": "sorted(v, key=lambda x: x % 2)",
    "running sum": "list(accumulate(v))",
    "running maximum": "list(accumulate(v, max))",
    "differences": "[b - a for a, b in pairwise([0] + v)]",
    "add position": "[x + n for n, x in enumerate(v)]",
    "every other": "v[::2]",
    "first four": "v[:4]",
}


def _ask(values):
    return json.loads((yield call("query", values=values)).split("\n")[0])


def _rule_for(pairs):
    """False if none fits. No stage changes a list of one."""
    if not any(seen for _, seen in pairs):
        return None
    (first, seen), *_ = pairs
    for modulus, factor in product([None, *MODULI], range(2, 20)) if seen else ():
        offset = seen[0] - factor * first
        rule = Rule(factor, offset % modulus if modulus else offset, modulus)
        if all([rule(value)] == wanted for value, wanted in pairs):
            return rule
    return False


def replicator(prompt):
    budget, singles, lists = int(re.search(r"up to (\d+) calls", prompt)[1]), [], []
    for value in Random(0).sample(range(1000), budget // 2):
        singles.append((value, (yield from _ask([value]))))
    for branches in range(1, 6):
        rules = [_rule_for([e for e in singles if e[0] % branches == n]) for n in range(branches)]
        if False not in rules:
            break
    for turn in range(budget // 2):
        values = [(each * (2 * turn + 1) + 97 * turn) % 1000 for each in PROBES[turn % 3 == 2]]
        lists.append((values, (yield from _ask(values))))
    orders = (each for length in range(4) for each in permutations(STAGES, length))
    stages = next(e for e in orders if all(Program(tuple(rules), e)(a) == b for a, b in lists))
    yield writing(
        "solution.py",
        SOLUTION.format(
            rules=[each and (each.factor, each.offset, each.modulus) for each in rules],
            stages="; ".join(f"v = {CODE[each]}" for each in stages),
        ),
    )
    assert "passes 20 of 20" in (yield call("submit"))


MODEL = """
import numpy as np

def library(rows):
    x = np.array(rows).T
    alone = [each for a in x for each in (abs(a), *(np.sin(k * a) for k in (1, 2, 3, 4)))]
    steps = [a > edge for a in x for edge in (-1, -0.5, 0, 0.5, 1)]
    pairs = [each for a in x for b in x for each in (a * b, b * (a > 0))]
    return np.array([np.ones(len(rows)), *x, *alone, *steps, *pairs], float).T

def predict(train_rows, train_targets, test_rows):
    a, y, chosen = library(train_rows), np.array(train_targets), list(range(len(train_rows[0]) + 1))
    keep = np.ones(len(y), bool)
    for _ in range(14):
        for _ in range(4):
            weights = np.linalg.lstsq(a[keep][:, chosen], y[keep], rcond=None)[0]
            misses = y - a[:, chosen] @ weights
            keep = abs(misses) < 5 * np.median(abs(misses))
        basis = np.linalg.qr(a[keep][:, chosen])[0]
        rest = a[keep] - basis @ (basis.T @ a[keep])
        gains = (misses[keep] @ rest) ** 2 / ((rest**2).sum(0) + 1e-6)
        if gains.max() < 0.03 * (misses[keep] ** 2).sum():
            break
        chosen.append(gains.argmax())
    return library(test_rows)[:, chosen[: len(weights)]] @ weights
"""


def modeller(prompt):
    baseline = yield call("submit")
    yield writing("solution.py", MODEL)
    errors = [float(re.search(r"is (\S+)\.\n", e)[1]) for e in (baseline, (yield call("submit")))]
    assert errors[1] < errors[0] / 3
