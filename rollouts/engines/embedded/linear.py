"""Linear layers for a CPU, with their weights packed once.

BLAS repacks the weights on every call, and for the few dozen rows of a decoding step that costs
more than the arithmetic.
"""

import torch
from torch import Tensor, nn


class _PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias  # some models read them
        self._packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.numel() <= inputs.shape[-1]:
            return nn.functional.linear(inputs, self.weight, self.bias)
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            inputs, self._packed, self.bias, "none", [], ""
        )
        return outputs


def tune_linear_layers(model: nn.Module) -> None:
    if not torch.backends.mkldnn.is_available():
        return
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            model.set_submodule(name, _PackedLinear(layer))
