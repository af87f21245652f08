"""Effort budgets: a trajectory that samples more than tau times its task's b0 is penalized."""

import json
from hashlib import blake2b
from math import floor, isfinite

from msgspec import Struct

from rollouts.config.schema import Config
from rollouts.config.sources.common import SourceConfig

PENALIZED_REWARD = -1.0


class DomainBudgets(Struct, frozen=True):
    by_task: dict[str, float]
    """b0: the median of the tokens that the cold-start model sampled."""
    typical: float
    """The median b0 of the domain, used for a task that has no b0 of its own."""


class Budgets(Struct, frozen=True):
    by_domain: dict[str, DomainBudgets]

    def tokens(self, source: SourceConfig, row: str, stage: int) -> int:
        """Returns a task's token budget at a stage. Stages past the last tau use that tau."""
        return self.times(source.taus[: stage + 1][-1], source, row)

    def times(self, factor: float, source: SourceConfig, row: str) -> int:
        domain = self.by_domain[source.domain]
        b0 = domain.by_task.get(task_key(json.loads(row)), domain.typical)
        # Rounded first, because 0.29 * 100 is a little under 29 in floating point.
        return min(2**62, floor(round(factor * b0, 6)))


def task_key(row: object) -> str:
    """Hashes a task's row. An id would not do: files may share ids, and reordering changes them."""
    return blake2b(json.dumps(row, sort_keys=True).encode(), digest_size=12).hexdigest()


def overlong_penalty(config: Config, sampled_tokens: int) -> float:
    """DAPO's soft penalty, which grows over the last `overlong_tokens` before the limit."""
    span, limit = config.effort.overlong_tokens, config.sampling.max_tokens
    if not (span and limit):
        return 0.0
    return config.effort.overlong_penalty * min(1, max(0, 1 - (limit - sampled_tokens) / span))


def with_penalty(reward: float, sampled_tokens: int, budget_tokens: int | None) -> float:
    """Applies the penalty if over budget. A reward that is not finite is left unchanged."""
    is_over = budget_tokens is not None and sampled_tokens > budget_tokens
    return PENALIZED_REWARD if is_over and isfinite(reward) else reward
