"""Float32 matrix products on a CPU by oneDNN, which on some beats the BLAS that torch calls."""

from typing import Any

import torch
from torch import Tensor, nn


def suits_onednn(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        inputs, weight, bias, "none", [], ""
    )
    return outputs


def fast_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Torch's `linear`, on any device and with its gradients."""
    if not (suits_onednn(inputs) and inputs.numel()) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(inputs, weight, bias)
    outputs: Tensor = _Linear.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
    return outputs


def train_with_onednn(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _FastLinear


class _FastLinear(nn.Linear):
    """A subclass, as torch.compile would recompile for each layer with its own `forward`."""

    def forward(self, input: Tensor) -> Tensor:
        return fast_linear(input, self.weight, self.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        d_rows, rows = d_outputs.flatten(0, -2), inputs.flatten(0, -2)
        d_bias = d_rows.sum(0) if context.needs_input_grad[2] else None
        # With both sides transposed, oneDNN would copy one, and then BLAS is as fast.
        d_weight = d_rows.T @ rows if context.needs_input_grad[1] else None
        return onednn_linear(d_outputs, weight.T), d_weight, d_bias
