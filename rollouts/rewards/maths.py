"""The built-in reward for maths. math-verify sets alarms, so it is hosted as a user's is."""

import logging
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from rollouts.rewards.answers import after_reasoning, is_exact, marked_answer

logging.getLogger("math_verify").setLevel(logging.CRITICAL)


def score(solution_str: str, ground_truth: Any) -> float:
    gold, marked = str(ground_truth), marked_answer(solution_str)
    if marked is not None and marked.replace(" ", "") == gold.replace(" ", ""):
        return 1.0
    if marked is None and is_exact(solution_str, gold):
        return 1.0
    given = parse(after_reasoning(solution_str)) if marked is None else _parsed(marked)
    return float(verify(_parsed(gold), given))


@lru_cache(maxsize=4096)
def _parsed(answer: str) -> Any:
    return parse(f"\\boxed{{{answer.strip('$ ')}}}")
