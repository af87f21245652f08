"""Lets a transformers model run many sequences as one unpadded row of tokens.

Each forward pass is handed an `Attention` that knows which tokens belong together. Other layers
treat all tokens alike, except recurrent ones, which are the caller's concern.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

_IMPLEMENTATION = "rollover"
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""The allowed SDPA backends. cuDNN, torch's choice on some GPUs, is slow on each new length."""

attend = sdpa_kernel(KERNELS)(scaled_dot_product_attention)


class Attention(Protocol):
    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        """Takes tensors of shape [1, heads, tokens, width]; gives [1, tokens, heads, width]."""


def replace_attention(model: PreTrainedModel) -> None:
    model.set_attn_implementation(_IMPLEMENTATION)


def packed_logits(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, rows: Tensor, attention: Attention
) -> Tensor:
    """The logits after the tokens at `rows`. The output layer runs for no other token."""
    output = model(
        input_ids=tokens[None],
        position_ids=positions[None],
        use_cache=False,
        logits_to_keep=rows,
        rollover_attention=attention,
    )
    logits: Tensor = output.logits[0]
    return logits.float()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _dispatch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    rollover_attention: Attention,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for option, feature in (("softcap", "soft-capped attention"), ("s_aux", "attention sinks")):
        if options.get(option) is not None:
            raise NotImplementedError(f"it has {feature}")
    if isinstance(mask, torch.Tensor):
        raise NotImplementedError("it builds an attention mask of its own")
    layer = module.layer_idx
    return rollover_attention(
        layer, query, key, value, scaling, _window(module.config, layer)
    ), None


def _window(config: Any, layer: int) -> int | None:
    # From the config, because not every family passes its window to the attention function.
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


AttentionInterface.register(_IMPLEMENTATION, _dispatch)
