"""Draws tokens from the whole distribution of the logits that it is given, on their device.

A draw's randomness comes from its stream's seed and its position alone, so neither a pause nor
the rest of the batch changes it. Nothing here waits for a GPU.
"""

from collections.abc import Sequence
from math import log

import torch
from torch import Tensor
from torch.nn.functional import pad

from rollouts.base.seeds import derive_seed
from rollouts.inference.embedded.batcher import DeviceTurn
from rollouts.models.devices import upload

_GROUP = 256
"""Sampling has two stages: it picks a group of this many token ids, then a token in it."""


@torch.inference_mode()
def sample(logits: Tensor, turns: Sequence[DeviceTurn]) -> Tensor:
    """Each turn's next token, with its log-probability at the turn's temperature.

    The logits are overwritten.
    """
    if not turns:
        return logits.new_empty(0, 2)
    given = [
        [turn.request.temperature or 1, _uniform(turn, "group"), _uniform(turn, "token")]
        for turn in turns
    ]
    numbers = upload(torch.tensor(given, dtype=torch.float64, device="cpu"), logits.device)
    weights = logits.sub_(logits.amax(dim=-1, keepdim=True))
    weights.div_(numbers[:, :1].float() * log(2)).exp2_()  # faster than exp
    if unfilled := -weights.shape[1] % _GROUP:
        weights = pad(weights, (0, unfilled))
    groups = weights.unflatten(1, (-1, _GROUP))
    masses = groups.sum(dim=-1)
    rows = torch.arange(len(turns), device=logits.device)
    group = _draw(masses, numbers[:, 1:2])
    tokens = group * _GROUP + _draw(groups[rows, group], numbers[:, 2:])
    logprobs = (weights[rows, tokens] / masses.sum(dim=-1)).log()
    tokens.clamp_(max=logits.shape[1] - 1)  # the next step embeds it even if the logits are NaN
    return torch.stack([tokens.double(), logprobs.double()], dim=1)


def _uniform(turn: DeviceTurn, what: str) -> float:
    return derive_seed(turn.request.seed, turn.length, what, bits=52) / 2**52


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    # In double precision, or the sum would stop noticing the entries of a long, thin tail.
    cumulative = weights.cumsum(dim=-1, dtype=torch.float64)
    places = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)[:, 0]
    return places.clamp_(max=weights.shape[1] - 1)  # where the weights are NaN
