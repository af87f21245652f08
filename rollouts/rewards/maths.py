"""The built-in reward for maths. math-verify sets alarms, so it is hosted as a user's is."""

import logging
import re
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from rollouts.rewards.answers import after_reasoning, is_exact, marked_answer, without_prose

logging.getLogger("math_verify").setLevel(logging.CRITICAL)
_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")


def score(solution_str: str, ground_truth: Any) -> float:
    gold, marked = str(ground_truth), marked_answer(solution_str)
    marked = marked and without_prose(marked)
    if is_exact(solution_str, gold) or (marked or "").replace(" ", "") == gold.replace(" ", ""):
        return 1.0
    if marked and (bases := [_BASE.fullmatch(each) for each in (gold, marked)])[0] and bases[1]:
        return float(bases[0].groups() == bases[1].groups())  # math-verify reads past a base
    given = parse(after_reasoning(solution_str)) if marked is None else _parsed(marked)
    return float(verify(_parsed(gold), given))


@lru_cache(maxsize=4096)
def _parsed(answer: str) -> Any:
    return parse(f"\\boxed{{{answer.strip('$ ')}}}")
