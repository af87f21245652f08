"""A transformers model, made to run spans of many sequences over the device pool."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollouts.inference.embedded.latent import Latent, find_latents
from rollouts.inference.embedded.linear import join_linear_layers
from rollouts.inference.embedded.paged_attention import PagedAttention
from rollouts.inference.embedded.recurrent import PagedRecurrence, Recurrent, wrap_recurrent_layers
from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.kv.device import DevicePool
from rollouts.models.attention import Attention, packed_logits, replace_attention
from rollouts.models.devices import synchronize
from rollouts.models.experts import ChosenExperts
from rollouts.models.published import named_weights

Recurrence = Callable[[Recurrent, Tensor], Tensor]


@dataclass(frozen=True)
class _Pass:
    """The attention and the recurrence that one forward pass uses."""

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


class ModelRunner:
    def __init__(self, model: PreTrainedModel) -> None:
        """`model` is modified in place, and cannot be used on its own afterwards."""
        self.model, self._device = model, model.device
        weights = named_weights(model)
        replace_attention(model)
        wrap_recurrent_layers(model)
        self._products = join_linear_layers(model, {id(e): name for name, e in weights.items()})
        unpacked = {id(each) for each in (*model.parameters(), *model.buffers())}
        self._weights = {name: each for name, each in weights.items() if id(each) in unpacked}
        self._latents = find_latents(model)
        self.has_latent_attention = bool(self._latents)
        self.chosen_experts: ChosenExperts | None = None
        """If it is set, each row of logits is followed by that token's routing, in more columns."""

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Copy `weights` into the existing tensors, reallocating any that `release` freed."""
        for name, own in self._weights.items():
            if own.shape != (new := weights[name]).shape:
                own.data = own.new_empty(new.shape)
            own.copy_(new, non_blocking=True)
        for product in self._products:
            product.load(weights)
        synchronize(self._device)

    def release(self) -> None:
        """Give up the memory of the weights, until the next `load`."""
        for each in self._weights.values():
            each.data = each.new_empty(0)
        for product in self._products:
            product.release()

    def logits(self, pool: DevicePool, spans: Sequence[TokenSpan]) -> Tensor:
        """The next-token logits of each span that wants them. One-token spans must come first."""
        return self.forward(spans, PagedAttention(pool, spans), PagedRecurrence(pool, spans))

    @torch.inference_mode()
    def forward(
        self, spans: Sequence[TokenSpan], attention: Attention, recur: Recurrence
    ) -> Tensor:
        ends = accumulate(len(span.tokens) for span in spans)
        tokens, positions, rows = (
            torch.tensor(each, dtype=torch.long, device=self._device)
            for each in (
                [token for span in spans for token in span.tokens],
                [place for span in spans for place in range(span.start, span.end)],
                [end - 1 for end, span in zip(ends, spans, strict=True) if span.wants_logits],
            )
        )
        return self.run(tokens, positions, rows, attention, recur)

    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        rows: Tensor,
        attention: Attention,
        recur: Recurrence,
    ) -> Tensor:
        mixing = _Pass(attention, recur, self._latents)
        logits = packed_logits(self.model, tokens, positions, rows, mixing)
        if self.chosen_experts:
            return torch.cat([logits, self.chosen_experts.at(rows).flatten(1)], dim=1)
        return logits
