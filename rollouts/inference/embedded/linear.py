"""An engine's linear layers, joined into one matrix product where they share an input.

On a GPU that saves kernel launches, which are much of a small decoding step. On a CPU the weights
are also packed once: BLAS would repack them on every call, which costs more than the arithmetic of
a few dozen rows.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rollouts.models.fusion import FUSED_DEVICES
from rollouts.models.onednn import onednn_linear, suits_onednn

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class JoinedLinear(nn.Module):
    """One matrix product for layers with the same input. It keeps each output until asked."""

    def __init__(self, layers: Sequence[nn.Linear], names: Mapping[int, str]) -> None:
        super().__init__()
        self.sizes = [layer.out_features for layer in layers]
        self._names = {
            kind: [names[id(getattr(layer, kind))] for layer in layers]
            for kind, _ in layers[0].named_parameters()
        }
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}
        self.weight = nn.Parameter(layers[0].weight.new_empty(0), requires_grad=False)
        self.bias = None if layers[0].bias is None else nn.Parameter(self.weight.clone(), False)
        self.load({names[id(each)]: each for layer in layers for each in layer.parameters()})

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Copy `weights` into the existing tensors, reallocating them after `release`."""
        for kind, names in self._names.items():
            own = getattr(self, kind)
            if not len(own):
                own.data = own.new_empty(sum(self.sizes), *weights[names[0]].shape[1:])
            for part, name in zip(own.split(self.sizes), names, strict=True):
                part.copy_(weights[name], non_blocking=True)

    def release(self) -> None:
        self._kept.clear()
        for own in self.parameters():
            own.data = own.new_empty(0)

    def dense_weight(self) -> Tensor:
        return self.weight

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)

    def part(self, number: int, inputs: Tensor) -> Tensor:
        if number not in self._kept or self._kept[number][0] is not inputs:
            for place, part in enumerate(self.forward(inputs).split_with_sizes(self.sizes, -1)):
                self._kept[place] = inputs, part
        return self._kept.pop(number)[1]


class _PackedLinear(JoinedLinear):
    """Holds its weight only in oneDNN's layout."""

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self.release()
        if len(names := self._names["weight"]) == 1 and self.bias is None:
            dense = weights[names[0]].detach().float()
        else:
            super().load(weights)
            dense = self.weight.data
        self._packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(dense, 32)
        self.weight.data = self.weight.new_empty(0)

    def release(self) -> None:
        super().release()
        self._packed = self.weight.data

    def dense_weight(self) -> Tensor:
        return self._packed.to_dense()

    def forward(self, inputs: Tensor) -> Tensor:
        return onednn_linear(inputs, self._packed, self.bias)


class _Part(nn.Module):
    def __init__(self, joined: JoinedLinear, number: int, bias: Tensor | None) -> None:
        super().__init__()
        self._joined, self._number, self.bias = joined, number, bias

    @property
    def weight(self) -> Tensor:
        """For the few models that read it. On a CPU it is unpacked on every access."""
        return self._joined.dense_weight().split_with_sizes(self._joined.sizes)[self._number]

    def forward(self, inputs: Tensor) -> Tensor:
        return self._joined.part(self._number, inputs)


def join_linear_layers(model: nn.Module, names_of: Mapping[int, str]) -> list[JoinedLinear]:
    """Replace linear layers with joined ones. `names_of` maps a weight's `id` to its name."""
    products = []
    for parent in [each for each in model.modules() if type(each) is not nn.Linear]:
        layers = {
            name: each
            for name, each in parent.named_children()
            if type(each) is nn.Linear and name != "kv_b_proj"
        }
        for names in (*_SAME_INPUT, *zip(layers)):
            group = [layers[name] for name in names if name in layers]
            kinds = {(e.in_features, e.bias is None, e.weight.dtype) for e in group}
            if len(group) < len(names) or len(kinds) > 1:
                continue
            if suits_onednn(group[0].weight):
                joined: JoinedLinear = _PackedLinear(group, names_of)
            elif group[1:] and group[0].weight.device.type in FUSED_DEVICES:
                joined = JoinedLinear(group, names_of)
            else:
                continue
            products.append(joined)
            for number, name in enumerate(names):
                parent.add_module(name, _Part(joined, number, layers.pop(name).bias))
    return products
