"""A user's advantage function, checked as it runs: one NaN would spoil a whole update."""

from math import isfinite
from numbers import Real

from rollouts.base.errors import InputError
from rollouts.base.user_code import describe, load_function
from rollouts.config.values import is_code
from rollouts.scheduler.advantages import Estimator

_KEY = "train.advantage"
_TRIALS = ((1.0, [0.0, 0.5, 1.0]), (0.0, [0.0, 0.0]), (1.0, [0.0, 0.0]), (-1.0, [0.0]))
"""An ordinary group, one without signal, a lone winner, and a single sibling."""


def load_estimator(name: str) -> Estimator | None:
    """Imports and tries "path/to/file.py:name". Returns None for a built-in's name."""
    if not is_code(name):
        return None
    function, short = load_function(name, _KEY), name.rpartition("/")[2]

    def estimate(reward: float, others: list[float]) -> float:
        given = f"given {reward:g} and {others!r:.200}"
        try:
            returned = function(reward, others.copy())
        except Exception as error:
            raise InputError(f"{_KEY}: {describe(short, error)}, {given}.") from error
        if not (isinstance(returned, Real) and isfinite(returned)):
            raise InputError(
                f"{_KEY}: {short} returned {returned!r:.80}, {given}. Return one finite number."
            )
        return float(returned)

    for trial in _TRIALS:
        estimate(*trial)
    return estimate
