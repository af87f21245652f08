"""Tree attention by torch's FlashAttention kernel, for a GPU in bfloat16. It has no mask at all.

Each branch is one sequence of a variable-length batch, whose queries end where its keys do. Those
keys are gathered again for the backward pass, so siblings keep no copies of their prompt's. That is
why this calls the kernel's forward and backward ops directly, and not `varlen_attn`.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rollouts.models.devices import upload
from rollouts.trainer.packing import TokenTree
from rollouts.trainer.tree_attention import Branch, branches_of, nodes_of

GATHERED_TOKENS = 2**16
"""The most keys that one kernel call gathers, unless a single branch has more."""


class _Call(NamedTuple):
    queries: slice
    keys: Tensor
    bounds: tuple[Tensor, Tensor, int, int]
    """The kernel's `cu_seqlens` for queries and keys, then the longest query and key lengths."""


class FlashAttention:
    def __init__(self, tree: TokenTree, window: int | None, like: Tensor) -> None:
        self.options = {"window_size_left": window - 1 if window else -1, "window_size_right": 0}
        batches: list[list[tuple[Branch, Tensor]]] = [[]]
        gathered = 0
        for branch in branches_of(tree):
            keys = nodes_of([*branch.seen(window), branch.own])
            if batches[-1] and gathered + len(keys) > GATHERED_TOKENS:
                batches, gathered = [*batches, []], 0
            batches[-1].append((branch, keys))
            gathered += len(keys)
        self.calls = [_call(each, tree.depth, like.device) for each in batches]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        width, wanted = query.shape[3], value.shape[3]
        padded = -(-max(width, wanted) // 8) * 8  # the kernel takes one width, a multiple of 8
        tensors = (
            (pad(e, (0, padded - e.shape[3])) if e.shape[3] < padded else e)[0].transpose(0, 1)
            for e in (query, key, value)
        )
        output: Tensor = _Flash.apply(*tensors, scale or width**-0.5, self)  # type: ignore[no-untyped-call]
        return output[None, :, :, :wanted]


def _call(batch: list[tuple[Branch, Tensor]], depth: int, device: torch.device) -> _Call:
    sizes = [len(branch.own) for branch, _ in batch], [len(keys) for _, keys in batch]
    starts = torch.tensor([[0, *accumulate(e)] for e in sizes], dtype=torch.int32, device="cpu")
    query_starts, key_starts = (upload(each, device) for each in starts)
    return _Call(
        slice(batch[0][0].own.start - depth, batch[-1][0].own.stop - depth),
        upload(torch.cat([keys for _, keys in batch]), device),
        (query_starts, key_starts, max(sizes[0]), max(sizes[1])),
    )


class _Flash(torch.autograd.Function):
    """FlashAttention with gathered keys, on tensors of [tokens, heads, width]."""

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, plan: FlashAttention
    ) -> Tensor:
        query, outputs, statistics = query.contiguous(), [], []
        for call in plan.calls:
            output, log_mass, state, unused, _ = torch.ops.aten._flash_attention_forward(
                *(query[call.queries], key.index_select(0, call.keys)),
                *(value.index_select(0, call.keys), *call.bounds, 0.0, True, False),
                scale=scale,
                **plan.options,
            )
            outputs.append(output)
            statistics += [log_mass, state, unused]
        joined: Tensor = torch.cat(outputs) if outputs[1:] else outputs[0]
        context.save_for_backward(query, key, value, joined, *statistics)
        context.scale, context.plan = scale, plan
        return joined

    @staticmethod
    def backward(context: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *statistics = context.saved_tensors
        d_output, d_queries = d_output.contiguous(), []
        d_key, d_value = (e.new_zeros(e.shape, dtype=torch.float32) for e in (key, value))
        for number, call in enumerate(context.plan.calls):
            log_mass, state, unused = statistics[3 * number : 3 * number + 3]
            d_query, d_keys, d_values = torch.ops.aten._flash_attention_backward(
                *(d_output[call.queries], query[call.queries]),
                *(key.index_select(0, call.keys), value.index_select(0, call.keys)),
                *(output[call.queries], log_mass, *call.bounds, 0.0, True, state, unused),
                scale=context.scale,
                **context.plan.options,
            )
            d_queries.append(d_query)
            d_key.index_add_(0, call.keys, d_keys.float())
            d_value.index_add_(0, call.keys, d_values.float())
        d_query = torch.cat(d_queries) if d_queries[1:] else d_queries[0]
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), None, None
