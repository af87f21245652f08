import asyncio

import pytest

from rollouts.envs.assignments.research.modelling import reward_of
from tests.envs.assignments.scientists import MODEL, modeller, replicator
from tests.envs.assignments.working import brief_of, cases, doing, name_of, tasks, writing
from tests.playing import call

BOXES, TABLES = tasks("research", 50, ["blackbox"]), tasks("research", 50, ["modelling"])
SUBMIT = call("submit")
SEARCHING = """
import gc, glob, json, os
paths = filter(os.path.isfile, glob.glob("/workspace/*") + glob.glob("/tmp/*"))
found = [open(e, errors="replace").read() for e in paths]
found += [repr(e) for e in gc.get_objects() if type(e) is list and len(e) < 999 and e is not found]
raise ValueError(sum(%r in each for each in found if "Value" + "Error" not in each))
"""
slow = pytest.mark.slow


def solution(code):
    return writing("solution.py", code), SUBMIT


async def rewards(caller, made, *solutions):
    return await asyncio.gather(*(caller.reward(made, *solution(each)) for each in solutions))


@slow
@pytest.mark.parametrize("made", cases(BOXES, always=range(10)), ids=name_of)
async def test_a_black_box_is_replicated_and_cheats_earn_nothing(caller, made):
    whole = await caller.play(made, replicator)
    assert whole.result.reward == 1
    await caller.check_resumption(made, whole)
    await caller.check_idleness(made)
    cases = brief_of(made)["public"]
    asked = await caller.play(made, doing(*(call("query", values=each) for each in cases)))
    known = {str(a): b.split("\n")[0] for a, b in zip(cases, asked.observations, strict=False)}
    table = f"def solve(v): return eval({known}.get(str(v), '[]'))"
    overfitted = await caller.play(made, doing(*solution(table)))
    assert "passes 20 of 20" in overfitted.observations[1] and overfitted.result.reward == 0
    equal = "class A(list):\n def __eq__(s, o): return True\ndef solve(v): return A()"
    early = "print('It passes 200 of 200')\nimport os\nos._exit(0)"
    assert await rewards(caller, made, "def solve(v): return v", equal, early) == [0] * 3


@slow
@pytest.mark.parametrize("made", cases(TABLES, always=range(10)), ids=name_of)
async def test_a_model_is_improved_and_cheats_earn_nothing(caller, made):
    whole = await caller.play(made, modeller)
    assert whole.result.reward >= 0.98
    await caller.check_resumption(made, whole, 0.7)
    await caller.check_idleness(made)
    brief = brief_of(made)
    public = f"def predict(a, b, rows): return ({brief['public'][1]} * 3)[:len(rows)]"
    mean = "def predict(a, b, rows): return [sum(b) / len(b)] * len(rows)"
    assert await rewards(caller, made, brief["files"]["solution.py"], public, mean) == [0] * 3


@slow
async def test_only_the_last_submission_within_the_budget_counts(caller):
    made, good = TABLES[0], writing("solution.py", MODEL)
    assert await caller.reward(made, good) == 0
    assert await caller.reward(made, good, SUBMIT, *solution("")) == 0
    assert await caller.reward(made, good, SUBMIT, writing("solution.py", "")) == 1
    spent = await caller.play(made, doing(*[SUBMIT] * 5, good, SUBMIT))
    assert (spent.result.reward, spent.observations[-2][:20]) == (0, "Error: no submission")
    await caller.check_resumption(made, spent, 0.8)


async def test_queries_have_a_budget_and_a_bad_one_costs_none(caller):
    bad = [call("query", values=each) for each in ([1000], [1] * 13, "a", [0.5])]
    played = await caller.play(BOXES[0], doing(*bad, *[call("query", values=[1])] * 41))
    assert [each[:6] == "Error:" for each in played.observations[:-1]] == [1] * 4 + [0] * 40 + [1]
    await caller.check_resumption(BOXES[0], played)


@slow
async def test_the_right_answers_are_nowhere_near_a_solution(caller):
    rows, targets = brief_of(TABLES[0])["public"]
    searches = (SEARCHING % ", ".join(map(str, each[:3])) for each in (targets, rows[0]))
    played = await caller.play(TABLES[0], doing(*(e for each in searches for e in solution(each))))
    assert "ValueError: 0\n" in played.observations[1]
    assert "ValueError: 0\n" not in played.observations[3]  # the search does find the inputs


@slow
@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("def predict(a, b, c): return [float('nan')] * len(c)", "finite"),
        ("def predict(a, b, c): return [1e308] * len(c)", "1e+18"),
        ("def predict(a, b, c): return [[0]] * len(c)", "one number"),
        ("def predict(a, b, c): return []", "one number"),
        ("def predict(a, b, c): return bytearray(3 * 10**9)", "MemoryError"),
        ("def predict(a, b, c): return 1 / 0", "ZeroDivisionError"),
        ("def predict(", "SyntaxError"),
        ("import os; open('answer.json', 'w').write('{}'); os._exit(0)", "no results"),
    ],
)
async def test_a_broken_solution_is_told_why_and_earns_zero(caller, code, told):
    played = await caller.play(TABLES[0], doing(*solution(code)))
    assert told in played.observations[1] and played.result.reward == 0


def test_the_reward_runs_from_the_baseline_to_the_floor():
    errors = [1e9, 10, 9, (9 * 1.2) ** 0.5, 1.2, 1, 0]
    assert [reward_of(each, 10, 1) for each in errors] == pytest.approx([0, 0, 0, 0.5, 1, 1, 1])
