"""Finds the shape of a model's KV, and tries the engine's whole path on it before any run does."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollouts.inference.embedded.recurrent import Recurrent
from rollouts.inference.embedded.runner import ModelRunner
from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.kv.device import DevicePool, KvShape
from rollouts.models.support import probing, require_same

_CUTS = ((0, 3), (3, 7), (7, 8), (8, 9))
"""The probe's token ranges: a prefill, a second prefill chunk, and two decode steps."""


def probed(model: PreTrainedModel) -> tuple[ModelRunner, "ModelProbe"]:
    device, dtype = model.device, model.dtype
    with probing(model) as (tokens, plain):
        runner, probe = ModelRunner(model), ModelProbe()
        runner.forward([TokenSpan([0, 1], 0, (), ())], probe, probe.recur)
        shape = probe.shape()
        own = 1 + shape.state_pages
        pool = DevicePool(shape, len(tokens) * own * shape.block_bytes, device)
        pool.clear(range(pool.blocks))
        logits = []
        for start, end in _CUTS:
            spans = [
                TokenSpan(row[start:end], start, [n * own], range(n * own + 1, (n + 1) * own))
                for n, row in enumerate(tokens.tolist())
            ]
            logits.append(runner.logits(pool, spans))
        require_same(torch.stack(logits, dim=1), plain[:, [end - 1 for _, end in _CUTS]], dtype)
    return runner, probe


class ModelProbe:
    def __init__(self) -> None:
        self.query_heads = 0
        self.windows: dict[int | None, None] = {}
        self._layers: list[int] = []
        self._kinds: set[tuple[int, int, int, torch.dtype]] = set()
        self._states: dict[int, list[Tensor]] = {}

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        self._layers.append(layer)
        self.query_heads, self.windows[window] = max(self.query_heads, query.shape[1]), None
        self._kinds.add((key.shape[1], key.shape[3], value.shape[3], key.dtype))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    def recur(self, module: Recurrent, hidden: Tensor) -> Tensor:
        output, state = module.run(hidden, ())
        self._states[module.layer] = [each.to("meta") for each in state]
        return output

    def shape(self) -> KvShape:
        if not self._layers:
            raise NotImplementedError("it has no attention that can be replaced")
        if len(set(self._layers)) < len(self._layers):
            raise NotImplementedError("its layers do not each run attention once")
        heads, width, _, dtype = next(iter(self._kinds))
        if self._kinds != {(heads, width, width, dtype)}:
            raise NotImplementedError("its keys and values differ in shape")
        if dtype == torch.bfloat16:  # decoding's scores get this type, and need more than 8 bits
            dtype = torch.float16
        return KvShape(tuple(self._layers), heads, width, dtype, self._states)
