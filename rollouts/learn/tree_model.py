"""A transformers model that reads trees of tokens, with the gradients of separate sequences.

A recurrent layer would read a tree as one sequence, so a model with any gets one example a tree.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rollouts.learn.examples import Example
from rollouts.learn.output_layer import Objective, Targets, chunked_loss
from rollouts.learn.packing import Tree, pack
from rollouts.learn.tree_attention import TreeAttention
from rollouts.models.attention import packed_logits, replace_attention
from rollouts.models.onednn import train_with_onednn
from rollouts.models.support import probing, recurrent_layers, require_same


class TreeModel(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        """Raises `InputError` if trees would change the model's logits."""
        super().__init__()
        self.model = model
        self.dtype = torch.float32
        """Of matrix products and attention. Weights and their gradients stay in float32."""
        with probing(model) as (tokens, plain):
            self._is_chunked = _ends_in_a_linear_layer(model, tokens)
            replace_attention(model)
            train_with_onednn(model)
            rows = [Example(token_ids=[*row, 0], targets=[len(row)]) for row in tokens.tolist()]
            logits = [
                self._logits(tree, torch.arange(len(tree.tokens), device=model.device))
                for tree in self.pack(rows, tokens.numel())
            ]
            require_same(torch.cat(logits), plain.flatten(0, 1), model.dtype)

    def blocks(self) -> list[nn.Module]:
        return [e for e in self.model.modules() if isinstance(e, GradientCheckpointingLayer)]

    def checkpoint_activations(self, enabled: bool) -> None:
        """Not by transformers' own switch, which works only with dropout on."""
        for block in self.blocks():
            vars(block).pop("forward", None)
            if enabled:
                vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)

    def pack(self, examples: Sequence[Example], max_tokens: int) -> list[Tree]:
        return pack(examples, 0 if recurrent_layers(self.model) else max_tokens)

    def forward(
        self, tree: Tree, temperature: float, objective: Objective
    ) -> tuple[Tensor, Tensor]:
        """The loss, and each target's log-probability, which has no gradient."""
        nodes = torch.tensor(tree.target_nodes, device=self.model.device)
        rows, row_of_target = nodes.unique(return_inverse=True)
        targets = Targets(row_of_target, nodes.new_tensor(tree.target_tokens), temperature)
        if self._is_chunked:
            layer: Any = self.model.get_output_embeddings()
            hidden = self._hidden(tree, rows, layer)
            return chunked_loss(layer, hidden, targets, objective, self.dtype)
        table = torch.log_softmax(self._logits(tree, rows) / temperature, dim=-1)
        logprobs = table[targets.rows, targets.tokens]
        places = torch.arange(len(nodes), device=nodes.device)
        return objective(logprobs, places), logprobs.detach()

    def _logits(self, tree: Tree, rows: Tensor) -> Tensor:
        tokens, positions = rows.new_tensor(tree.tokens), rows.new_tensor(tree.positions)
        attention = TreeAttention(tree, positions)
        with torch.autocast(rows.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            return packed_logits(self.model, tokens, positions, rows, attention)

    def _hidden(self, tree: Tree, rows: Tensor, layer: nn.Module) -> Tensor:
        """What the output layer would be given. It is given no row instead."""
        given = []

        def intercept(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            given.append(inputs[0][0])
            return inputs[0][:, :0]

        with layer.register_forward_pre_hook(intercept):
            self._logits(tree, rows)
        return given[0]


def _ends_in_a_linear_layer(model: PreTrainedModel, tokens: Tensor) -> bool:
    """Some families scale or cap their logits after it."""
    layer, outputs = model.get_output_embeddings(), []
    if type(layer) is not nn.Linear:
        return False
    with layer.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
        logits = model(input_ids=tokens, use_cache=False).logits
    return len(outputs) == 1 and torch.equal(outputs[0], logits)
