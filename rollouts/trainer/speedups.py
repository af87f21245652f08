"""Turns the trainer's fast paths for a GPU on, as each gives what the plain path gives.

One that fails, in any way, is left off with a notice.
"""

from functools import partial
from random import Random

import torch
from torch import Tensor

from rollouts.models.fusion import can_compile, compile_layers, on_trial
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
    """Returns the notices."""
    notices: list[str] = []
    model, batch = trees.model, _trial_batch(trees.model.config.get_text_config().vocab_size)
    with on_trial("FlashAttention", lambda: None, notices):
        for kind in trees.attention_kinds:
            found = _try_attention(FlashAttention, batch, kind, model.device, torch.bfloat16)
            exact = _try_attention(MaskedAttention, batch, kind, model.device, torch.float32)
            for pair in zip(found, exact, strict=True):
                require_close(*pair, 0.1)
        trees.planner = FlashAttention
    if compiles and can_compile(model):
        exact = _try_batch(trees, batch)
        with on_trial("compiled layers", partial(compile_layers, model, False), notices):
            compile_layers(model, True)
            for recomputes in (False, True):
                with trees.recomputing(recomputes):
                    for pair in zip(_try_batch(trees, batch), exact, strict=True):
                        require_close(*pair, 0.15)
    return notices


def _trial_batch(vocabulary: int) -> list[Example]:
    """A trunk with two children, of which one has branches."""
    chance = Random(0)

    def tokens(count: int) -> list[int]:
        return chance.choices(range(vocabulary // 4, vocabulary // 2), k=count)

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
    results, chance = [], torch.Generator().manual_seed(0)
    window = min(kind.window, 100) if kind.window else None  # so that it hides something
    for tree in pack(batch, _MICRO_BATCH_TOKENS)[0].walk():
        own, read = len(tree.tokens), tree.depth + len(tree.tokens)
        shapes = [
            (1, kind.heads, own, kind.width),
            (1, kind.kv_heads, read, kind.width),
            (1, kind.kv_heads, read, kind.value_width),
            (1, own, kind.heads, kind.value_width),
        ]
        query, key, value, d_output = (
            torch.randn(each, generator=chance).bfloat16().to(device, dtype).requires_grad_()
            for each in shapes
        )
        output = planner(tree, window, query)(query, key, value, None)
        gradients = torch.autograd.grad(output, (query, key, value), d_output)
        results += [output.detach().flatten(2), *(e.transpose(1, 2).flatten(2) for e in gradients)]
    return results


def _try_batch(trees: TreeModel, batch: list[Example]) -> list[Tensor]:
    """The log-probabilities, and the size of each weight's gradient."""
    passes = Passes(trees, 1.0, supervised, sum(len(each.targets) for each in batch))
    try:
        for tree in trees.pack(batch, _MICRO_BATCH_TOKENS):
            passes.run(tree, nesting_of(tree.children), {})
        sizes = [each.grad.norm() for each in trees.parameters() if each.grad is not None]
        return [passes.logprobs - passes.logprobs.mean(), torch.stack(sizes)]
    finally:
        trees.zero_grad()
