"""Linear layers for a CPU, with their weights packed once, and joined where they share an input.

BLAS repacks the weights on every call, and for the few dozen rows of a decoding step that costs
more than the arithmetic.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from rollouts.models.onednn import onednn_linear, suits_onednn

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class PackedMatmul:
    """One matrix product for layers with the same input. It keeps each output until asked."""

    def __init__(self, layers: Sequence[nn.Linear], names: Mapping[int, str]) -> None:
        self.sizes = [layer.out_features for layer in layers]
        self._weights = [names[id(layer.weight)] for layer in layers]
        self._biases = [names[id(layer.bias)] for layer in layers if layer.bias is not None]
        self.load({names[id(each)]: each for layer in layers for each in layer.parameters()})

    def load(self, weights: Mapping[str, Tensor]) -> None:
        def joined(names: list[str]) -> Tensor:
            return torch.cat([weights[name].detach().float() for name in names])

        self.release()
        self.packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(joined(self._weights), 32)
        self._bias = joined(self._biases) if self._biases else None

    def release(self) -> None:
        self.packed = torch.empty(0, device="cpu")
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}

    def part(self, number: int, inputs: Tensor) -> Tensor:
        if number not in self._kept or self._kept[number][0] is not inputs:
            parts = onednn_linear(inputs, self.packed, self._bias).split_with_sizes(self.sizes, -1)
            self._kept = {place: (inputs, part) for place, part in enumerate(parts)}
        return self._kept.pop(number)[1]


class _PackedLinear(nn.Module):
    def __init__(self, product: PackedMatmul, number: int, bias: Tensor | None) -> None:
        super().__init__()
        self._product, self._number, self.bias = product, number, bias

    @property
    def weight(self) -> Tensor:
        """The dense weight, unpacked on every access, for the few models that read it."""
        return self._product.packed.to_dense().split_with_sizes(self._product.sizes)[self._number]

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product.part(self._number, inputs)


def pack_linear_layers(model: nn.Module, names_of: Mapping[int, str]) -> list[PackedMatmul]:
    """Replace linear layers with packed ones. `names_of` maps a weight's `id` to its name."""
    products = []
    for parent in [each for each in model.modules() if type(each) is not nn.Linear]:
        layers = {
            name: each
            for name, each in parent.named_children()
            if type(each) is nn.Linear and suits_onednn(each.weight) and name != "kv_b_proj"
        }
        for names in (*_SAME_INPUT, *zip(layers)):
            group = [layers[name] for name in names if name in layers]
            if (
                len(group) == len(names)
                and len({(e.in_features, e.bias is None) for e in group}) == 1
            ):
                products.append(product := PackedMatmul(group, names_of))
                for number, name in enumerate(names):
                    parent.add_module(name, _PackedLinear(product, number, layers.pop(name).bias))
    return products
