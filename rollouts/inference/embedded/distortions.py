"""Penalties, truncation and greedy decoding, for rollouts that are not trained.

They follow vLLM's definitions and order. Stored log-probabilities are of the changed distribution.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rollouts.config.schema import SamplingConfig
from rollouts.inference.turn import EngineTurn
from rollouts.models.devices import upload

_WARPERS: dict[str, Any] = {
    "min_p": MinPLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
}


@torch.inference_mode()
def distorted(logits: Tensor, turns: Sequence[EngineTurn], sampling: SamplingConfig) -> Tensor:
    """The logits before temperature, with -inf for each token that is ruled out."""
    rows: dict[tuple[float, float | None], list[int]] = {}
    for row, turn in enumerate(turns):
        rows.setdefault((turn.request.temperature, turn.request.top_p), []).append(row)
    for (temperature, top_p), alike in rows.items():
        own = replace(sampling, temperature=temperature, top_p=top_p or sampling.top_p)
        if own.distortions or not temperature:
            for row in alike:
                _penalize(logits[row], turns[row], own)
            places = upload(torch.tensor(alike, device="cpu"), logits.device)
            logits[places] = _truncated(logits[places], own)
    return logits


def _truncated(logits: Tensor, sampling: SamplingConfig) -> Tensor:
    if not sampling.temperature:
        best = logits.argmax(dim=-1, keepdim=True)
        return torch.full_like(logits, -inf).scatter_(1, best, logits.gather(1, best))
    scaled = logits / sampling.temperature
    for name, warper in _WARPERS.items():
        if name in sampling.distortions:
            scaled = warper(getattr(sampling, name))(None, scaled)
    return logits.masked_fill_(scaled == -inf, -inf)


def has_penalties(sampling: SamplingConfig) -> bool:
    return any(name.endswith("penalty") for name in sampling.distortions)


def _penalize(logits: Tensor, turn: EngineTurn, sampling: SamplingConfig) -> None:
    if not has_penalties(sampling):
        return
    tokens, factor = torch.tensor(turn.tokens, device=logits.device), sampling.repetition_penalty
    seen = logits[tokens]
    logits[tokens] = torch.where(seen > 0, seen / factor, seen * factor)
    sampled, counts = tokens[len(tokens) - turn.sampled :].unique(return_counts=True)
    logits[sampled] -= sampling.presence_penalty + sampling.frequency_penalty * counts
