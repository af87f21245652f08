"""Latent attention (MLA), with its KV kept compressed.

transformers expands one latent vector into a key and a value for every head. Here that expansion
is applied to the queries and the outputs instead, so all heads attend to the latent itself.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rollouts.models.attention import Attention


class Latent:
    def __init__(self, module: Any) -> None:
        self._plain_width: int = module.qk_nope_head_dim
        self._expansion, self._heads = module.kv_b_proj, module.num_heads
        module.kv_b_proj.register_forward_pre_hook(self._record_latent)

    def attend(
        self, attention: Attention, layer: int, query: Tensor, key: Tensor, scale: float | None
    ) -> Tensor:
        width, rank = self._plain_width, self._expansion.in_features
        weight = self._expansion.weight.unflatten(0, (self._heads, -1))
        to_key, to_value = weight.tensor_split([width], dim=1)
        shared = torch.cat([self._latent.reshape(1, 1, -1, rank), key[:, :1, :, width:]], dim=-1)
        query_in_latent = torch.cat([query[..., :width] @ to_key, query[..., width:]], dim=-1)
        scale = scale or query.shape[-1] ** -0.5
        output = attention(layer, query_in_latent, shared, shared, scale, None)
        return torch.einsum("bthr,hvr->bthv", output[..., :rank], to_value)

    def _record_latent(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._latent = inputs[0]


def find_latents(model: nn.Module) -> dict[int, Latent]:
    modules: list[Any] = [each for each in model.modules() if hasattr(each, "kv_b_proj")]
    return {each.layer_idx: Latent(each) for each in modules}
