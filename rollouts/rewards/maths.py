"""The built-in maths reward. math-verify uses alarm signals, so this runs in a host process.

Integers and exact forms are compared exactly. A decimal may round a non-terminating number.
"""

import logging
import re
from functools import lru_cache
from math import prod
from typing import Any

import sympy
from math_verify import parse, verify

from rollouts.rewards.answers import is_exact, is_sentence, number_in, quantity
from rollouts.rewards.statements import last_statement

logging.getLogger("math_verify").setLevel(logging.CRITICAL)
EXACT = 1e-40
"""The relative tolerance between two exact forms, each evaluated to 60 digits."""
ROUNDED = 1e-5
FLOATING = 1e-12
"""The tolerance for terminating decimals, which a task file may have stored as floats."""
_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")
_E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})(?![\w.])")
_HEDGE = re.compile(r"\b(?:or|not|either|maybe)\b")


def score(solution_str: str, ground_truth: Any) -> float:
    if is_exact(solution_str, str(ground_truth)):
        return 1.0
    gold, statement = quantity(str(ground_truth)), last_statement(solution_str)
    if not statement:
        return float(_is_equal(_parsed(gold.value), parse(_with_powers(solution_str))))
    given = quantity(statement.text)
    if not given.may_equal(gold):
        return 0.0
    if given.value.replace(" ", "") == gold.value.replace(" ", ""):
        return 1.0
    if (bases := [_BASE.fullmatch(each.value) for each in (gold, given)])[0] and bases[1]:
        return float(bases[0].groups() == bases[1].groups())  # math-verify ignores the base
    if is_sentence(given.value):
        found = [] if _HEDGE.search(given.value) else parse(_with_powers(given.value))
        return float(_is_equal(_parsed(gold.value), found))
    return float(_is_equal(_parsed(gold.value), _parsed(given.value)))


@lru_cache(maxsize=4096)
def _parsed(answer: str) -> Any:
    if "." not in answer and (number := number_in(answer)) is not None:
        return [sympy.Rational(number.numerator, number.denominator)]
    latex = _with_powers(re.sub(r"\\?\$", "", answer))
    return parse(f"\\boxed{{{latex}}}")


def _with_powers(text: str) -> str:
    """Rewrites 1e5 as a power of ten, or math-verify would read the e as Euler's number."""
    return _E_NOTATION.sub(r"\1 \\times 10^{\2}", text)


def _is_equal(gold: list[Any], given: list[Any]) -> bool:
    """Compares plain numbers here, as math-verify's rounding makes all tiny numbers equal."""
    pair = [each[0] for each in (gold, given) if each and _is_plain_number(each[0])]
    if len(pair) < 2:
        return bool(verify(gold, given))
    decimals = [each.atoms(sympy.Float) for each in pair]
    one, other = (
        each.xreplace({e: sympy.Rational(str(e)) for e in own}).doit()
        for each, own in zip(pair, decimals, strict=True)
    )
    tolerance = EXACT
    if any(decimals) and not (one.is_integer and other.is_integer):
        tolerance = FLOATING if _has_finite_decimal(one) and _has_finite_decimal(other) else ROUNDED
    wanted, found = one.evalf(60), other.evalf(60)
    if not (wanted.is_finite and found.is_finite) or (one.is_integer and other.is_integer):
        return bool(one == other)
    return bool(abs(wanted - found) <= tolerance * abs(wanted))


def _is_plain_number(value: Any) -> bool:
    """Whether the value is arithmetic that is quick to evaluate. Percentages are excluded."""
    if not (isinstance(value, sympy.Expr) and value.is_number):
        return False
    kinds = (sympy.Number, sympy.NumberSymbol, sympy.Add, sympy.Mul, sympy.Pow)
    if not all(isinstance(each, kinds) for each in sympy.preorder_traversal(value)):
        return False
    exponents = [e.exp for e in sympy.preorder_traversal(value) if isinstance(e, sympy.Pow)]
    return all(e.is_Number for e in exponents) and prod(max(1, abs(e)) for e in exponents) < 10**4


def _has_finite_decimal(number: Any) -> bool:
    return bool(number.is_Rational and not 10**400 % number.q)
