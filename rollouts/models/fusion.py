"""Fuses a decoder layer's norms, rotary embedding and activations, with `torch.compile`.

All the layers share one compilation, which serves any number of tokens. Attention stays outside it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rollouts.base.errors import first_line
from rollouts.models.support import recurrent_layers

T = TypeVar("T")

FUSED_DEVICES = {"cuda"}
BACKEND = "inductor"


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]


def can_compile(model: PreTrainedModel) -> bool:
    """Not with recurrent layers, which loop over tokens, or latent attention, which uses a hook."""
    return not (recurrent_layers(model) or any(hasattr(e, "kv_b_proj") for e in model.modules()))


def compile_layers(model: nn.Module, enabled: bool) -> None:
    if enabled:
        from torch._inductor import config

        # Or a norm's epsilon would be a tensor on the host, which each call has to read.
        torch._dynamo.config.specialize_float = True
        # Or a norm's backward pass would be compiled again as micro-batches pass certain sizes.
        config.triton.mix_order_reduction_non_strict_mode = True
    for layer in decoder_layers(model):
        vars(layer).pop("forward", None)
        if enabled:
            vars(layer)["forward"] = torch.compile(layer.forward, dynamic=True, backend=BACKEND)


def compile_by_rows(function: Callable[..., T]) -> Callable[..., T]:
    """Compile a function of tensors once, for any size of their first dimensions."""
    compiled = torch.compile(function, backend=BACKEND)

    def call(*tensors: Tensor) -> T:
        if min(map(len, tensors)) < 2:  # which would be compiled separately
            return function(*tensors)
        for each in tensors:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        return compiled(*tensors)

    return call


@contextmanager
def try_or_undo(feature: str, undo: Callable[[], object], notices: list[str]) -> Iterator[None]:
    """Test a fast path in the block. On any error but GPU OOM, call `undo` and add a notice."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        undo()
        notices.append(f"goes without {feature}, and so is slower: {first_line(error)}")
