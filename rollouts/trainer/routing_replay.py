"""Routing replay: an MoE layer uses the experts that the sampler chose for a token.

Only the choice is replayed. The experts' weights in the mixture are the trainer's own, so routers
are still trained. A token with no stored routing, as in a prompt, is routed as usual.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollouts.base.errors import InputError
from rollouts.models.devices import upload
from rollouts.models.experts import ChosenExperts, moe_blocks
from rollouts.models.routing import RoutingShape
from rollouts.trainer.packing import TokenTree

REPLAYED, CHANGED = -2, -1
"""The columns of `RoutingReplay.counts` that follow each expert's."""


class RoutingReplay:
    def __init__(self, model: nn.Module, shape: RoutingShape) -> None:
        self.forced: Tensor | None = None
        """[tokens, layers, top_k] for the tree that is being run, with -1 for a free choice."""
        self._shape, self._chosen = shape, ChosenExperts(model, shape)
        self._own: dict[int, Tensor] = {}
        for layer, block, _ in moe_blocks(model):
            vars(block)["forward"] = partial(self._forward, layer, block.forward)

    def table_of(self, tree: TokenTree, device: torch.device) -> Tensor | None:
        if tree.routing is None:
            return None
        table = torch.full((len(tree.tokens), *self._shape[:2]), -1, dtype=torch.int16)
        table[tree.targets[0]] = torch.from_numpy(self._shape.decode(tree.routing)).short()
        return upload(table, device)

    @contextmanager
    def forcing(self, table: Tensor | None) -> Iterator[None]:
        before, self.forced = self.forced, table
        try:
            yield
        finally:
            self.forced = before

    def counts(self, nodes: Tensor) -> Tensor:
        """For these tokens of the last pass, a row for each layer: every expert's tokens, then how
        many were replayed, and for how many of those the router would have chosen otherwise."""
        counts = nodes.new_zeros(self._shape.layers, self._shape.experts + 2)
        for layer, chosen in self._chosen.by_layer.items():
            used = chosen[nodes]
            counts[layer].index_add_(0, used.flatten(), torch.ones_like(used).flatten())
            if self.forced is not None:
                own = self._own[layer][nodes]
                counts[layer, REPLAYED] = (self.forced[nodes, layer, 0] >= 0).sum()
                counts[layer, CHANGED] = (own.sort().values != used.sort().values).any(-1).sum()
        return counts

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, layer: int, forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        if self.forced is None:
            return forward(*inputs, **named)
        with _ForcedChoice(self.forced[:, layer].long(), self._shape.experts) as choice:
            output = forward(*inputs, **named)
        if choice.own is None:
            raise InputError("train.replay_routing: this model's routers do not choose by top-k")
        self._own[layer] = choice.own
        return output


class _ForcedChoice(TorchFunctionMode):
    """Takes the place of a router's `topk` over all experts. Families differ in all around it."""

    def __init__(self, forced: Tensor, experts: int) -> None:
        super().__init__()
        self.own: Tensor | None = None
        self._forced, self._scores_shape = forced, (len(forced), experts)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_choice = func in (torch.topk, Tensor.topk) and args[0].shape == self._scores_shape
        if not (is_choice and result.indices.shape == self._forced.shape):
            return result
        self.own = result.indices
        used = torch.where(self._forced < 0, result.indices, self._forced)
        return type(result)((args[0].gather(1, used).clone(), used))
