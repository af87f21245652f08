"""Enables the engine's GPU fast paths one by one, each only if its output matches the plain path's.

A fast path that fails in any way stays off, with a notice. So a model or a GPU that a kernel does
not suit is slower, and never wrong.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rollouts.inference.embedded.probe import ModelProbe
from rollouts.inference.embedded.runner import ModelRunner
from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.embedded.step_inputs import StepInputs, Tiling
from rollouts.inference.kv.device import DevicePool, KvShape
from rollouts.inference.kv.keys import blocks_for
from rollouts.models.fusion import can_compile, compile_layers, try_or_undo
from rollouts.models.support import require_close, require_same

if TYPE_CHECKING:
    from rollouts.inference.embedded.fused_runner import FusedRunner

MAX_WIDTH = 256
_STEPS = (
    ((0, 150), (0, 3), (0, 70)),
    ((150, 151), (3, 67), (70, 75)),
    ((151, 152), (67, 68), (75, 76)),
    ((152, 153), (68, 69), (76, 77)),
)
"""Test steps for three sequences: a prefill, a mixed step, two decodes. Each spans 2+ blocks."""
_LONGEST = 153


@dataclass
class Speedups:
    shape: KvShape
    runner: "FusedRunner | None" = None
    features: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


@torch.inference_mode()
def speed_up(runner: ModelRunner, probe: ModelProbe, max_batch: int, max_context: int) -> Speedups:
    model, found = runner.model, Speedups(probe.shape())
    if runner.has_latent_attention or found.shape.width > MAX_WIDTH:
        return found
    shape = found.shape._replace(dtype=model.dtype, is_fused=True)
    plain = _try_steps(runner.logits, found.shape, runner)

    def compare(feature: str) -> None:
        assert found.runner
        try:
            require_same(_try_steps(found.runner.logits, shape, runner), plain, model.dtype)
        finally:
            found.runner.drop_graphs()
        found.features.append(feature)

    with try_or_undo("fused attention", partial(setattr, found, "runner", None), found.notices):
        from rollouts.inference.embedded.fused_attention import tiling_for
        from rollouts.inference.embedded.fused_runner import FusedRunner

        tiling = tiling_for(shape, probe.query_heads, tuple(probe.windows), model.device)
        check_attention(shape, probe.query_heads, tiling, model.device)
        found.runner = FusedRunner(runner, tiling, max(3, max_batch), max(_LONGEST, max_context))
        compare("fused attention")
        found.shape = shape
    if found.runner and can_compile(model):
        with try_or_undo("compiled layers", partial(compile_layers, model, False), found.notices):
            compile_layers(model, True)
            compare("compiled layers")
        undo = partial(setattr, found.runner, "uses_graphs", False)
        with try_or_undo("CUDA graphs", undo, found.notices):
            found.runner.uses_graphs = True
            compare("CUDA graphs")
    return found


def check_attention(shape: KvShape, heads: int, tiling: Tiling, device: torch.device) -> None:
    """Compare the kernels with plain float32 attention, a far finer test than comparing logits."""
    from rollouts.inference.embedded.fused_attention import FusedAttention
    from rollouts.inference.embedded.graphs import exact_size

    shape = shape._replace(layers=(0,), states={})
    pool, rng = _pool_for_steps(shape, device), torch.Generator().manual_seed(0)
    sizes = [(3, count, _LONGEST, shape.width) for count in (heads, shape.heads, shape.heads)]
    tensors = [torch.randn(e, generator=rng).to(device, shape.dtype) for e in sizes]
    query, key, value = (e.float().repeat_interleave(heads // e.shape[1], 1) for e in tensors)
    distance = (places := torch.arange(_LONGEST, device=device))[:, None] - places
    for window in tiling.windows:
        hidden = (distance < 0) | (distance >= (window or _LONGEST))
        scores = (query @ key.mT * shape.width**-0.5).masked_fill(hidden, -torch.inf)
        exact = scores.softmax(-1) @ value
        for step in _STEPS:
            spans = _spans(step, [range(_LONGEST)] * 3, shape)
            inputs = StepInputs(exact_size(spans), tiling, pool.blocks, device)
            inputs.fill(spans)
            *own, expected = (
                torch.cat([each[n, :, start:end] for n, (start, end) in enumerate(step)], 1)[None]
                for each in (*tensors, exact)
            )
            output = FusedAttention(pool, inputs)(0, own[0], own[1], own[2], None, window)
            require_close(output, expected.transpose(1, 2), 0.02)


def _try_steps(
    logits: Callable[[DevicePool, Sequence[TokenSpan]], Tensor], shape: KvShape, runner: ModelRunner
) -> Tensor:
    pool = _pool_for_steps(shape, runner.model.device)
    middle = int(runner.model.config.get_text_config().vocab_size) // 2
    tokens = [[middle + (7 * at + n) % (middle // 2) for at in range(_LONGEST)] for n in range(3)]
    for span in _spans(_STEPS[0], tokens, shape):
        pool.clear(span.state)
    return torch.cat([logits(pool, _spans(step, tokens, shape)).clone() for step in _STEPS])


def _pool_for_steps(shape: KvShape, device: torch.device) -> DevicePool:
    """A pool for the test steps, filled with NaN to expose any read of unwritten memory."""
    blocks = 3 * (blocks_for(_LONGEST) + shape.state_pages)
    pool = DevicePool(shape, blocks * shape.block_bytes, device)
    pool.kv.fill_(torch.nan)
    return pool


def _spans(
    step: Sequence[tuple[int, int]], tokens: Sequence[Sequence[int]], shape: KvShape
) -> list[TokenSpan]:
    count = blocks_for(_LONGEST)
    own = [range(n, 3 * (count + shape.state_pages), 3) for n in range(3)]
    return [
        TokenSpan(row[start:end], start, blocks[:count], blocks[count:])
        for (start, end), row, blocks in zip(step, tokens, own, strict=True)
    ]
