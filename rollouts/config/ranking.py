"""A user's ranking, checked as it runs: a rank that cannot be ordered would stop an engine."""

from math import isfinite
from numbers import Real

from rollouts.base.errors import InputError
from rollouts.base.user_code import describe, load_function
from rollouts.scheduler.commands import Rank
from rollouts.scheduler.ranking import Ranking, Standing


def load_ranking(name: str | None) -> Ranking | None:
    """Imports the ranking "path/to/file.py:name", and wraps it to check its results."""
    return None if name is None else checked(load_function(name, "schedule.ranking"))


def checked(ranking: Ranking) -> Ranking:
    def rank(standing: Standing) -> Rank:
        try:
            returned = ranking(standing)
        except Exception as error:
            problem = describe("the ranking", error)
            raise InputError(f"schedule.ranking: {problem}, given {standing}.") from error
        if not isinstance(returned, tuple) or not all(
            isinstance(term, Real) and isfinite(term) for term in returned
        ):
            raise InputError(
                f"schedule.ranking: the ranking returned {returned!r:.80}, given {standing}. "
                "Return a tuple of finite numbers."
            )
        return tuple(map(float, returned))

    return rank
