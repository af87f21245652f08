"""A group's rewards from pairwise comparisons: each member gets the share that it wins.

Every pair is compared in both orders, so a judge's position bias favours no member.
"""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import msgspec
from msgspec import Struct


class Candidate(Struct, frozen=True):
    name: str
    result: str
    is_too_long: bool = False


class Case(Struct, frozen=True):
    task: str
    candidates: Sequence[Candidate]

    @property
    def contenders(self) -> list[Candidate]:
        """The candidates that are judged. An overlong one scores 0, even against another."""
        return [each for each in self.candidates if not each.is_too_long]

    def pairs(self) -> list[tuple[Candidate, Candidate]]:
        return list(permutations(self.contenders, 2))


class Comparison(Struct, frozen=True):
    first: str
    second: str
    first_scores: tuple[float, ...]
    """One score for each criterion of the rubric."""
    second_scores: tuple[float, ...]
    notes: str

    def points_of(self, name: str) -> float:
        lead = round(sum(self.first_scores) - sum(self.second_scores), 6)
        return 0.5 if not lead else float((lead > 0) == (name == self.first))


class Verdict(NamedTuple):
    reward: float
    judgement: str
    """The rubric, the member's result and its comparisons, as JSON."""


def verdicts(case: Case, rubric: Sequence[str], comparisons: Sequence[Comparison]) -> list[Verdict]:
    default_wins = 2 * (len(case.candidates) - len(case.contenders))

    def verdict(candidate: Candidate) -> Verdict:
        own = [each for each in comparisons if candidate.name in (each.first, each.second)]
        points = sum(each.points_of(candidate.name) for each in own)
        points += 0 if candidate.is_too_long else default_wins
        record = {"rubric": rubric, "too_long": candidate.is_too_long, "bouts": own}
        record["result"] = candidate.result
        reward = points / (2 * (len(case.candidates) - 1))
        return Verdict(reward, msgspec.json.encode(record).decode())

    return list(map(verdict, case.candidates))


def cut(text: str, limit: int) -> str:
    left_out = len(text) - limit
    return text if left_out <= 0 else f"{text[:limit]}\n({left_out:,} more characters follow.)"
