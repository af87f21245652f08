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
        self._replays: dict[Padding, tuple[StepInputs, Callable[[], None]]] = {}
        self._graphs: graphs.CudaGraphs | None = None
        self._logits: Tensor | None = None

    @torch.inference_mode()
    def logits(self, pool: DevicePool, spans: Sequence[TokenSpan]) -> Tensor:
        """Like `ModelRunner.logits`, but the next call may overwrite the result."""
        exact = graphs.exact_size(spans)
        padding = graphs.padded_size(exact, self._max_batch) if self.uses_graphs else None
        if padding is None:
            blocks = sum(blocks_for(span.end) for span in spans)
            inputs = StepInputs(exact, self._tiling, blocks, pool.device)
            wanted = inputs.fill(spans)
            return self._forward(pool, inputs, PagedRecurrence(pool, spans))[:wanted]
        if padding not in self._replays:
            self._capture(pool, spans, padding)
        inputs, replay = self._replays[padding]
        wanted = inputs.fill(spans)
        replay()
        assert self._logits is not None
        return self._logits[:wanted]

    def _capture(self, pool: DevicePool, spans: Sequence[TokenSpan], padding: Padding) -> None:
        """Capture a graph on the step's real inputs. Repeating a pass only rewrites its KV."""
        blocks = padding.sequences * min(self._max_blocks, pool.blocks)
        inputs = StepInputs(padding, self._tiling, blocks, pool.device)
        inputs.fill(spans)
        forward = partial(self._forward, pool, inputs, PagedRecurrence(pool, ()))
        if self._graphs is None or self._logits is None:
            batch = self._max_batch
            largest = graphs.padded_size(Padding(batch, batch, False), batch)
            assert largest
            first = forward()
            self._graphs = graphs.CudaGraphs()
            self._graphs.require_no_sync(forward)
            self._logits = first.new_empty(largest.sequences, first.shape[1])
        target = self._logits[: padding.sequences]

        def work() -> None:
            target.copy_(forward())

        self._replays[padding] = inputs, self._graphs.capture(work)

    def _forward(self, pool: DevicePool, inputs: StepInputs, recur: PagedRecurrence) -> Tensor:
        attention = FusedAttention(pool, inputs)
        return self._runner.run(inputs.tokens, inputs.positions, inputs.rows, attention, recur)
