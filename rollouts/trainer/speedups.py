"""Enables the trainer's GPU fast paths, each only if its results match the plain path's.

A fast path that fails in any way stays off, with a notice.
"""

from functools import partial
from random import Random

import torch
from torch import Tensor

from rollouts.models.fusion import can_compile, try_or_undo
from rollouts.models.support import require_close
from rollouts.trainer.flash_attention import FlashAttention
from rollouts.trainer.masked_attention import MaskedAttention
from rollouts.trainer.objectives import supervised
from rollouts.trainer.packing import pack
from rollouts.trainer.passes import Passes, nesting_of
from rollouts.trainer.tree_attention import AttentionKind, Planner
from rollouts.trainer.tree_model import TreeModel
from rollouts.types.examples import Example

_MICRO_BATCH_TOKENS = 400


def speed_up(trees: TreeModel, compiles: bool) -> list[str]:
    """Enable the fast paths that pass their test. Returns a notice for each that failed."""
    notices: list[str] = []
    model, batch = trees.model, _trial_batch(trees.model.config.get_text_config().vocab_size)
    with try_or_undo("FlashAttention", lambda: None, notices):
        for kind in trees.attention_kinds:
            found = _try_attention(FlashAttention, batch, kind, model.device, torch.bfloat16)
            exact = _try_attention(MaskedAttention, batch, kind, model.device, torch.float32)
            for pair in zip(found, exact, strict=True):
                require_close(*pair, 0.1)
        trees.planner = FlashAttention
    if compiles and can_compile(model):
        exact = _try_batch(trees, batch)
        with try_or_undo("compiled layers", partial(trees.compile_parts, False), notices):
            trees.compile_parts(True)
            for recomputes in (False, True):
                with trees.recomputing(recomputes):
                    for pair in zip(_try_batch(trees, batch), exact, strict=True):
                        require_close(*pair, 0.15)
    return notices


def _trial_batch(vocabulary: int) -> list[Example]:
    """A test batch that packs into a trunk with two children, one of which has branches."""
    rng = Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(vocabulary // 4, vocabulary // 2), k=count)

    prompt = tokens(150)
    rows = [prompt + tokens(count) for count in (200, 90, 30, 2)]
    return [Example(token_ids=row, targets=[*range(150, len(row))]) for row in rows]


def _try_attention(
    planner: Planner,
    batch: list[Example],
    kind: AttentionKind,
    device: torch.device,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Outputs and gradients, for the same random inputs each time."""
    results, rng = [], torch.Generator().manual_seed(0)
    window = min(kind.window, 100) if kind.window else None  # short enough to mask some keys
    for tree in pack(batch, _MICRO_BATCH_TOKENS)[0].walk():
        own, read = len(tree.tokens), tree.depth + len(tree.tokens)
        shapes = [
            (1, kind.heads, own, kind.width),
            (1, kind.kv_heads, read, kind.width),
            (1, kind.kv_heads, read, kind.value_width),
            (1, own, kind.heads, kind.value_width),
        ]
        query, key, value, d_output = (
            torch.randn(each, generator=rng).bfloat16().to(device, dtype).requires_grad_()
            for each in shapes
        )
        output = planner(tree, window, query)(query, key, value, None)
        gradients = torch.autograd.grad(output, (query, key, value), d_output)
        results += [output.detach().flatten(2), *(e.transpose(1, 2).flatten(2) for e in gradients)]
    return results


def _try_batch(trees: TreeModel, batch: list[Example]) -> list[Tensor]:
    """Run the batch. Returns centered log-probabilities, and each weight's gradient norm."""
    passes = Passes(trees, 1.0, supervised, sum(len(each.targets) for each in batch))
    try:
        for tree in trees.pack(batch, _MICRO_BATCH_TOKENS):
            passes.run(tree, nesting_of(tree.children), {})
        sizes = [each.grad.norm() for each in trees.parameters() if each.grad is not None]
        return [passes.logprobs - passes.logprobs.mean(), torch.stack(sizes)]
    finally:
        trees.zero_grad()
