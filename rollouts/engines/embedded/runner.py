"""A transformers model, made to run spans of many sequences over the device pool."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollouts.engines.embedded.latent import Latent, find_latents
from rollouts.engines.embedded.linear import tune_linear_layers
from rollouts.engines.embedded.paged_attention import PagedAttention
from rollouts.engines.embedded.recurrent import PagedRecurrence, Recurrent, wrap_recurrent_layers
from rollouts.engines.embedded.spans import Span
from rollouts.kv.device import DevicePool
from rollouts.models.attention import Attention, packed_logits, replace_attention

Recurrence = Callable[[Recurrent, Tensor], Tensor]


@dataclass(frozen=True)
class _Pass:
    """The two ways in which tokens meet, for one forward pass."""

    attention: Attention
    recur: Recurrence
    latents: Mapping[int, Latent]

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        if layer in self.latents:
            return self.latents[layer].attend(self.attention, layer, query, key, scale)
        return self.attention(layer, query, key, value, scale, window)


class Runner:
    def __init__(self, model: PreTrainedModel) -> None:
        """The model is changed, and is of no other use afterwards."""
        self._model, self._device = model, model.device
        replace_attention(model)
        wrap_recurrent_layers(model)
        tune_linear_layers(model)
        self._latents = find_latents(model)

    def logits(self, pool: DevicePool, spans: Sequence[Span]) -> Tensor:
        """After each span that wants them. Spans of one token must come before all others."""
        return self.forward(spans, PagedAttention(pool, spans), PagedRecurrence(pool, spans))

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], attention: Attention, recur: Recurrence) -> Tensor:
        ends = accumulate(len(span.tokens) for span in spans)
        tokens, positions, rows = (
            torch.tensor(each, dtype=torch.long, device=self._device)
            for each in (
                [token for span in spans for token in span.tokens],
                [place for span in spans for place in range(span.start, span.end)],
                [end - 1 for end, span in zip(ends, spans, strict=True) if span.wants_logits],
            )
        )
        mixing = _Pass(attention, recur, self._latents)
        return packed_logits(self._model, tokens, positions, rows, mixing)
