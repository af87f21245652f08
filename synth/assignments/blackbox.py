"""Generates black-box tasks. Difficulty adds rules, moduli, dropped values and stages."""

from random import Random

from rollouts.envs.assignments.research.blackbox import (
    MAX_LENGTH,
    STAGES,
    VALUES,
    BlackBoxBrief,
    Program,
    Rule,
)
from rollouts.envs.assignments.research.submissions import CPU_SECONDS
from synth.assignments.order import AssignmentDraft, AssignmentOrder

PUBLIC_CASES, HIDDEN_CASES = 20, 200
SUBMISSIONS = 5
MODULI = range(23, 200)

_PROMPT = """\
A black box takes a list of up to {length} integers from 0 to {top}, and returns a list of \
integers. It is a short, deterministic program, which first treats each value by itself and may \
then rework the list. Find out what it does, with up to {queries} calls of `query`.

Then write solution.py, with a function `solve(values)` that does the same, and hand it in with \
`submit`, at most {submissions} times. It may use {seconds} s of CPU time in all. Your last \
submission earns the share of hidden cases that it gets right. When you are done, reply without \
a tool call."""


def write_blackbox(order: AssignmentOrder) -> AssignmentDraft:
    rng, level = order.rng, order.difficulty
    cases: list[list[int]] = []
    while not cases:
        branches = rng.randint(*[(1, 1), (1, 2), (2, 3), (3, 4), (4, 5)][level - 1])
        rules: list[Rule | None] = [_rule(rng, level) for _ in range(branches)]
        if level >= 3 and rng.random() < 0.6:
            rules[rng.randrange(branches)] = None
        program = Program(tuple(rules), tuple(rng.sample(list(STAGES), (level + 1) // 2)))
        cases = _distinct_cases(program, rng)
    brief = BlackBoxBrief(
        program=program,
        queries=20 + 20 * level,
        submissions=SUBMISSIONS,
        public=cases[:PUBLIC_CASES],
        hidden=cases[PUBLIC_CASES:],
    )
    prompt = _PROMPT.format(
        length=MAX_LENGTH,
        top=VALUES[-1],
        queries=brief.queries,
        submissions=SUBMISSIONS,
        seconds=CPU_SECONDS,
    )
    return AssignmentDraft(prompt, brief)


def _rule(rng: Random, level: int) -> Rule:
    modulus = rng.choice(MODULI) if rng.random() < (level - 1) / 5 else None
    return Rule(rng.randint(2, 19), rng.randint(1, 99), modulus)


def _distinct_cases(program: Program, rng: Random) -> list[list[int]]:
    """Test cases with distinct, non-trivial outputs, or an empty list if there are too few."""
    by_output, wanted = {}, PUBLIC_CASES + HIDDEN_CASES
    for _ in range(3 * wanted):
        case = rng.choices(VALUES, k=rng.randint(5, MAX_LENGTH))
        if len(set(output := program(case))) > 1 and output != case:
            by_output[tuple(output)] = case
        if len(by_output) == wanted:
            return list(by_output.values())
    return []
