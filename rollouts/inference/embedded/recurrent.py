"""Runs a hybrid model's recurrent layers on a packed row, each sequence from its own state.

The layers themselves are transformers', called with its own cache class, so they use whatever
kernels it finds, such as those of flash-linear-attention.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, LinearAttentionLayer

from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.kv.device import DevicePool
from rollouts.models.support import recurrent_layers


class Recurrent(nn.Module):
    """Wraps a recurrent layer, so that each forward pass can supply the states to run it on."""

    def __init__(self, inner: nn.Module, layer: int) -> None:
        super().__init__()
        self.inner, self.layer = inner, layer

    def forward(self, hidden_states: Tensor, *, rollover_attention: Any, **_: Any) -> Tensor:
        output: Tensor = rollover_attention.recur(self, hidden_states)
        return output

    def run(self, hidden: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Run equal-length sequences from `state` (empty: from scratch). Returns new state too."""
        cache = Cache(layers=[LinearAttentionLayer()] * (self.layer + 1))
        if state:
            cache.update_conv_state(state[0], self.layer)
        if state[1:]:
            cache.update_recurrent_state(state[1], self.layer)
        output = self.inner(hidden_states=hidden, cache=cache)
        after = (cache.get_conv_state(self.layer), cache.get_recurrent_state(self.layer))
        return output, [each for each in after if each is not None]


def wrap_recurrent_layers(model: PreTrainedModel) -> None:
    unwrapped = set(recurrent_layers(model))
    for name, module in list(model.named_modules()):
        layer = getattr(module, "layer_idx", None)
        if layer in unwrapped and any(isinstance(each, nn.Conv1d) for each in module.children()):
            model.set_submodule(name, Recurrent(module, layer))
            unwrapped.remove(layer)
    if unwrapped:
        raise NotImplementedError("its recurrent layers keep their state in an unknown way")


class PagedRecurrence:
    def __init__(self, pool: DevicePool, spans: Sequence[TokenSpan]) -> None:
        self._pool = pool
        rows, pages, first = defaultdict(list), defaultdict(list), 0
        for span in spans if pool.state_pages else ():
            size = len(span.tokens)
            rows[size].append(range(first, first + size))
            pages[size].append(span.state)
            first += size
        self._batches = [
            [torch.tensor(each[size], device=pool.device) for each in (rows, pages)]
            for size in rows
        ]

    def __call__(self, module: Recurrent, hidden: Tensor) -> Tensor:
        output = torch.empty_like(hidden)
        for rows, pages in self._batches:
            before = self._pool.read_state(module.layer, pages)
            output[0, rows], after = module.run(hidden[0, rows], before)
            self._pool.write_state(module.layer, pages, after)
        return output
