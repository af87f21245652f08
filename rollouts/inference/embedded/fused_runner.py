"""Runs steps with the fused attention kernel and, where the model allows, as CUDA graphs."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from rollouts.inference.embedded import graphs
from rollouts.inference.embedded.fused_attention import FusedAttention
from rollouts.inference.embedded.recurrent import PagedRecurrence
from rollouts.inference.embedded.runner import ModelRunner
from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.embedded.step_inputs import Padding, StepInputs, Tiling
from rollouts.inference.kv.device import DevicePool
from rollouts.inference.kv.keys import blocks_for

_Replay = tuple[StepInputs, Callable[[], None]]


class FusedRunner:
    def __init__(
        self, runner: ModelRunner, tiling: Tiling, max_batch: int, max_context: int
    ) -> None:
        self.uses_graphs = False
        self._runner, self._tiling = runner, tiling
        self._max_batch, self._max_blocks = max_batch, blocks_for(max_context)
        self.drop_graphs()

    def drop_graphs(self) -> None:
        """Discard the CUDA graphs. Call it whenever the KV pool or the weights are reallocated."""
        self._replays: dict[Padding, _Replay] = {}
        self._graphs: graphs.CudaGraphs | None = None
        self._logits: Tensor | None = None

    @torch.inference_mode()
    def capture_all(self, pool: DevicePool) -> None:
        """Capture every graph now, so that no step stops for one. The largest comes first."""
        for padding in graphs.all_sizes(self._max_batch)[::-1] if self.uses_graphs else ():
            self._capture(pool, padding)

    @torch.inference_mode()
    def logits(
        self, pool: DevicePool, spans: Sequence[TokenSpan], samples: Tensor | None = None
    ) -> Tensor:
        """Like `ModelRunner.logits`, but the next call may overwrite the result.

        `samples` are the last step's, for the spans whose token the host has not read yet.
        """
        exact = graphs.exact_size(spans)
        padding = graphs.padded_size(exact, self._max_batch) if self.uses_graphs else None
        if padding is None:
            blocks = sum(blocks_for(span.end) for span in spans)
            inputs = StepInputs(exact, self._tiling, blocks, pool.device)
        else:
            inputs, replay = self._replays.get(padding) or self._capture(pool, padding)
        wanted = inputs.fill(spans)
        if samples is not None and len(samples):
            inputs.take_tokens(samples)
        if padding is None:
            return self._forward(pool, inputs, PagedRecurrence(pool, spans))[:wanted]
        replay()
        assert self._logits is not None
        return self._logits[:wanted]

    def _capture(self, pool: DevicePool, padding: Padding) -> _Replay:
        """Capture a graph on a step that is all padding, and so writes no KV."""
        blocks = padding.sequences * min(self._max_blocks, pool.blocks)
        inputs = StepInputs(padding, self._tiling, blocks, pool.device)
        inputs.fill(())
        forward = partial(self._forward, pool, inputs, PagedRecurrence(pool, ()))
        if self._graphs is None or self._logits is None:
            rows = max(each.sequences for each in graphs.all_sizes(self._max_batch))
            first = forward()
            self._graphs = graphs.CudaGraphs()
            self._graphs.require_no_sync(forward)
            self._logits = first.new_empty(rows, first.shape[1])
        target = self._logits[: padding.sequences]

        def work() -> None:
            target.copy_(forward())

        self._replays[padding] = inputs, self._graphs.capture(work)
        return self._replays[padding]

    def _forward(self, pool: DevicePool, inputs: StepInputs, recur: PagedRecurrence) -> Tensor:
        attention = FusedAttention(pool, inputs)
        return self._runner.run(inputs.tokens, inputs.positions, inputs.rows, attention, recur)
