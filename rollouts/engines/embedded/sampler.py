"""Draws tokens from the whole distribution of the logits that it is given.

A draw's randomness comes from its stream's seed and its position alone, so neither a pause nor
the rest of the batch changes it.
"""

from collections.abc import Sequence
from math import log

import torch
from torch import Tensor
from torch.nn.functional import pad

from rollouts.engines.protocol import NOT_FINITE
from rollouts.engines.turn import Turn
from rollouts.errors import RunError
from rollouts.seeds import derive_seed

_GROUP = 256
"""A draw picks one such run of the vocabulary, and then a token in it."""


@torch.inference_mode()
def sample(logits: Tensor, turns: Sequence[Turn]) -> list[tuple[int, float]]:
    """Each turn's next token, with its log-probability at the turn's temperature.

    The logits are overwritten.
    """
    if not turns:
        return []
    temperatures = logits.new_tensor([turn.request.temperature or 1 for turn in turns])
    weights = logits.sub_(logits.amax(dim=-1, keepdim=True))
    weights.div_(temperatures[:, None] * log(2)).exp2_()  # faster than exp
    if unfilled := -weights.shape[1] % _GROUP:
        weights = pad(weights, (0, unfilled))
    groups = weights.unflatten(1, (-1, _GROUP))
    masses = groups.sum(dim=-1)
    if not masses.isfinite().all():
        raise RunError(NOT_FINITE)
    rows = torch.arange(len(turns), device=logits.device)
    group = _draw(masses, turns, "group")
    tokens = group * _GROUP + _draw(groups[rows, group], turns, "token")
    logprobs = (weights[rows, tokens] / masses.sum(dim=-1)).log()
    return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))


def _draw(weights: Tensor, turns: Sequence[Turn], what: str) -> Tensor:
    # In double precision, or the sum would stop noticing the entries of a long, thin tail.
    cumulative = weights.cumsum(dim=-1, dtype=torch.float64)
    draws = [derive_seed(e.request.seed, len(e.tokens), what, bits=52) / 2**52 for e in turns]
    thresholds = cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds, right=True)[:, 0]
