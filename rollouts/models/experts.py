"""Finds a model's MoE blocks, and notes the experts that each chooses."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from rollouts.models.fusion import decoder_layers
from rollouts.models.routing import RoutingShape


def moe_blocks(model: nn.Module) -> Iterator[tuple[int, nn.Module, nn.Module]]:
    """Each layer's number, the module that holds its router and experts, and those experts."""
    for number, layer in enumerate(decoder_layers(model)):
        for block in layer.modules():
            yield from ((number, block, e) for e in block.children() if hasattr(e, "has_gate"))


class ChosenExperts:
    def __init__(self, model: nn.Module, shape: RoutingShape) -> None:
        self.shape = shape
        self.by_layer: dict[int, Tensor] = {}
        """From the last pass: [tokens, top_k] for each MoE layer."""
        for layer, _, experts in moe_blocks(model):
            experts.register_forward_pre_hook(partial(self._note, layer))

    def at(self, rows: Tensor) -> Tensor:
        """The routing of these tokens of the last pass, as [rows, layers, top_k]."""
        dense = torch.zeros_like(next(iter(self.by_layer.values())))
        return torch.stack([self.by_layer.get(n, dense) for n in range(self.shape.layers)], 1)[rows]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note(self, layer: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.by_layer[layer] = inputs[1].reshape(-1, self.shape.top_k)
