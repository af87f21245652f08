"""The experts that an MoE model's routers chose for a token, as engines report and runs store them.

A token's routing is an array of [layers, top_k] expert numbers, as bytes, with zeros for a dense
layer. It belongs to the position whose logits the token was drawn from. No torch is imported.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollouts.base.errors import InputError


class RoutingShape(NamedTuple):
    layers: int
    top_k: int
    experts: int

    @property
    def dtype(self) -> str:
        return "u1" if self.experts <= 256 else "<u2"

    def encode(self, numbers: NDArray[Any]) -> list[bytes]:
        """Each token's routing, from all their expert numbers in order."""
        rows = numbers.astype(self.dtype).reshape(-1, self.layers * self.top_k)
        return [row.tobytes() for row in rows]

    def decode(self, rows: NDArray[np.uint8]) -> NDArray[np.int64]:
        """From a row of bytes for each token. A row of 0xFF, which is unknown, gives -1."""
        numbers = rows.view(self.dtype).astype(np.int64)
        numbers[(rows == 0xFF).all(axis=1)] = -1
        return numbers.reshape(-1, self.layers, self.top_k)


def routing_shape(config: Any) -> RoutingShape | None:
    """From a transformers config. None for a dense model."""
    text = config.get_text_config()
    experts = getattr(text, "num_experts", None) or getattr(text, "num_local_experts", None)
    top_k = getattr(text, "num_experts_per_tok", None)
    return RoutingShape(text.num_hidden_layers, top_k, experts) if experts and top_k else None


def shape_to_replay(folder: Path) -> RoutingShape:
    from transformers import AutoConfig

    if shape := routing_shape(AutoConfig.from_pretrained(folder)):
        return shape
    raise InputError("train.replay_routing: this model has no experts to route to. Remove it.")
