"""Attention for one engine step on a GPU. It launches the kernels, and never waits for them."""

from functools import cache
from math import log
from typing import Any

import torch
import triton
from torch import Tensor

from rollouts.inference.embedded import kernels
from rollouts.inference.embedded.step_inputs import StepInputs, Tile, Tiling, Window
from rollouts.inference.kv.device import DevicePool, KvShape
from rollouts.inference.kv.keys import BLOCK_TOKENS

PROGRAMS_PER_PROCESSOR = 8
"""Several waves of Triton programs, so that the last, partly filled wave costs little."""
STORED_ROWS = 16
COMBINED_PARTS = 16
MIN_ROWS = 16
"""The fewest rows that a matrix product on tensor cores can have."""


def tiling_for(
    shape: KvShape, heads: int, windows: tuple[Window, ...], device: torch.device
) -> Tiling:
    programs = PROGRAMS_PER_PROCESSOR * _limits(device)[0]
    group = heads // shape.heads
    return Tiling(windows, _prefill_rows(shape, group) // group, max(1, programs // shape.heads))


class FusedAttention:
    def __init__(self, pool: DevicePool, inputs: StepInputs) -> None:
        self._shape, self._kv, self._inputs = pool.shape, pool.kv, inputs
        padded = _padded(pool.shape.width)
        self._sizes = {"WIDTH": pool.shape.width, "PADDED": padded}
        stage_bytes = 2 * BLOCK_TOKENS * padded * pool.shape.dtype.itemsize
        self._stages = max(1, min(3, _limits(pool.device)[1] // stage_bytes - 1))

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        shape, inputs, kv = self._shape, self._inputs, self._kv[:, self._shape.layers.index(layer)]
        query, key, value = (e if e.stride(3) == 1 else e.contiguous() for e in (query, key, value))
        _, heads, tokens, width = query.shape
        group, has_prefill = heads // shape.heads, inputs.padding.has_prefill
        sizes: dict[str, Any] = self._sizes | {"KV_HEADS": shape.heads, "BLOCK": BLOCK_TOKENS}
        kernels.store[shape.heads, triton.cdiv(tokens, STORED_ROWS)](
            *(key, value, kv, inputs.slots, tokens, key.stride(2), key.stride(1)),
            *(value.stride(2), value.stride(1), kv.stride(0)),
            **sizes,
            ROWS=STORED_ROWS,
        )
        output = (query.new_zeros if has_prefill else query.new_empty)(1, tokens, heads, width)
        splits = len(inputs.splits[window]) // len(Tile._fields)
        parts = query.new_empty(splits, heads, width, dtype=torch.float32)
        log_masses = parts.new_empty(splits, heads)

        def attend(tiles: Tensor, target: Tensor, rows: int, is_split: bool) -> None:
            kernels.attend[shape.heads, len(tiles) // len(Tile._fields)](
                *(query, kv, inputs.table, tiles, target, log_masses),
                *((scale or width**-0.5) / log(2), query.stride(2), query.stride(1), kv.stride(0)),
                **sizes | {"GROUP": group, "ROWS": rows, "WINDOW": window or 0, "SPLIT": is_split},
                num_warps=8 if rows * sizes["PADDED"] >= 128 * 128 else 4,
                num_stages=self._stages,
            )

        attend(inputs.splits[window], parts, _padded(group), True)
        kernels.combine[heads, inputs.padding.sequences](
            *(parts, log_masses, inputs.bounds[window], output),
            **self._sizes | {"HEADS": heads, "PARTS": COMBINED_PARTS},
        )
        if has_prefill:  # last, as `combine` has written zeros to some of these rows
            attend(inputs.tiles[window], output, _prefill_rows(shape, group), False)
        return output


def _padded(size: int) -> int:
    return max(MIN_ROWS, 1 << (size - 1).bit_length())


def _prefill_rows(shape: KvShape, group: int) -> int:
    """The query rows of a prefill tile: as many as fit in 32 KB, up to 128."""
    return max(_padded(group), min(128, 2**15 // (_padded(shape.width) * shape.dtype.itemsize)))


@cache
def _limits(device: torch.device) -> tuple[int, int]:
    """The GPU's SM count and shared memory per SM. Triton's interpreter gets an H100's memory."""
    if device.type != "cuda":
        return 2, 227 * 1024
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.shared_memory_per_block_optin
