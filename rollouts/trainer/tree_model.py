"""A transformers model that reads trees of tokens, with the gradients of separate sequences.

A recurrent layer would read a tree as one sequence, so a model with any gets one example a tree.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rollouts.models.attention import packed_logits, replace_attention
from rollouts.models.devices import upload
from rollouts.models.fusion import compile_by_rows, compile_layers, decoder_layers
from rollouts.models.onednn import train_with_onednn
from rollouts.models.routing import routing_shape
from rollouts.models.support import probing, recurrent_layers, require_same
from rollouts.trainer.masked_attention import MaskedAttention
from rollouts.trainer.output_layer import (
    LossSettings,
    Objective,
    Softmax,
    Targets,
    chunked_loss,
    softmax,
)
from rollouts.trainer.packing import Numbers, TokenTree, pack
from rollouts.trainer.routing_replay import RoutingReplay
from rollouts.trainer.tree_attention import AttentionKind, KeysAndValues, Planner, TreeAttention
from rollouts.types.examples import Example


class Pass(NamedTuple):
    loss: Tensor
    logprobs: Tensor
    """The log-probabilities of the tree's targets, without gradient."""
    entropies: Tensor
    places: Tensor
    """The index of each among the batch's targets."""
    kept: KeysAndValues
    """If the tree is a trunk, the keys and values that its children attend to."""
    routing_counts: Tensor | None = None


class TreeModel(nn.Module):
    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        """`probe` must be called before any pass."""
        super().__init__()
        self.model = model
        self.dtype = dtype
        """The dtype of activations and matrix products. Weights and gradients stay in float32."""
        self.planner: Planner = MaskedAttention
        self.softmax: Softmax = softmax
        self.attention_kinds: set[AttentionKind] = set()
        model.get_input_embeddings().register_forward_hook(lambda _, __, out: out.to(self.dtype))
        for experts in (each for each in model.modules() if hasattr(each, "has_gate")):
            kind: Any = type(experts)
            experts.__class__ = _under_autocast(kind)
        shape = routing_shape(model.config)
        self._replay = RoutingReplay(model, shape) if shape else None

    @classmethod
    def probed(cls, model: PreTrainedModel, dtype: torch.dtype = torch.float32) -> Self:
        trees = cls(model, dtype)
        trees.probe()
        return trees

    def probe(self) -> None:
        """Replace the model's attention. Raises `InputError` if trees would change its logits."""
        model = self.model
        with self._autocast(), probing(model) as (tokens, plain):
            self._is_chunked = _ends_in_a_linear_layer(model, tokens)
            replace_attention(model)
            train_with_onednn(model)
            rows = [Example(token_ids=[*row, 0], targets=[len(row)]) for row in tokens.tolist()]
            logits = [
                self._logits(tree, self._tensor(np.arange(len(tree.tokens))), {})[0]
                for tree in self.pack(rows, tokens.numel())
            ]
            require_same(torch.cat(logits), plain.flatten(0, 1), self.dtype)

    @contextmanager
    def recomputing(self, enabled: bool) -> Iterator[None]:
        """Activation checkpointing. Transformers' own switch works only with dropout on."""
        before = {each: each.forward for each in decoder_layers(self.model) if enabled}
        for layer, forward in before.items():
            vars(layer)["forward"] = partial(
                checkpoint, forward, use_reentrant=False, context_fn=self._routing_again
            )
        try:
            yield
        finally:
            for layer, forward in before.items():
                vars(layer)["forward"] = forward

    def compile_parts(self, enabled: bool) -> None:
        compile_layers(self.model, enabled)
        self.softmax = compile_by_rows(softmax) if enabled else softmax

    def pack(self, examples: Sequence[Example], max_tokens: int) -> list[TokenTree]:
        return pack(examples, 1 if recurrent_layers(self.model) else max_tokens)

    def forward(
        self,
        tree: TokenTree,
        past: KeysAndValues,
        temperature: float,
        objective: Objective,
        entropy_weights: Tensor | None,
    ) -> Pass:
        targets = Targets(tree, self.model.device)
        run = partial(self._pass, tree, targets, past, temperature, objective, entropy_weights)
        if not self._replay:
            return run()
        with self._replay.forcing(self._replay.table_of(tree, self.model.device)):
            return run()._replace(routing_counts=self._replay.counts(targets.nodes[targets.rows]))

    def _routing_again(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """A trunk's layers are recomputed after other trees have run, with its own routing."""
        replay = self._replay
        return nullcontext(), replay.forcing(replay.forced) if replay else nullcontext()

    def _pass(
        self,
        tree: TokenTree,
        targets: Targets,
        past: KeysAndValues,
        temperature: float,
        objective: Objective,
        entropy_weights: Tensor | None,
    ) -> Pass:
        rows, places = targets.nodes, targets.places
        if self._is_chunked:
            layer: Any = self.model.get_output_embeddings()
            hidden, kept = self._hidden(partial(self._logits, tree, rows, past), layer)
            settings = LossSettings(
                objective, temperature, self.dtype, self.softmax, entropy_weights
            )
            return Pass(*chunked_loss(layer, hidden.float(), targets, settings), places, kept)
        logits, kept = self._logits(tree, rows, past)
        table = torch.log_softmax(logits / temperature, dim=-1)
        logprobs = table[targets.rows, targets.tokens]
        loss, table = (
            objective(logprobs, places),
            table.detach() if entropy_weights is None else table,
        )
        entropies = -(table.exp() * table).sum(-1)[targets.rows]
        if entropy_weights is not None:
            loss = loss - entropies @ entropy_weights[places]
        return Pass(loss, logprobs.detach(), entropies.detach(), places, kept)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def _tensor(self, numbers: Numbers) -> Tensor:
        return upload(torch.from_numpy(numbers), self.model.device)

    def _logits(
        self, tree: TokenTree, rows: Tensor, past: KeysAndValues
    ) -> tuple[Tensor, KeysAndValues]:
        tokens, positions = self._tensor(tree.tokens), self._tensor(tree.positions)
        attention = TreeAttention(tree, past, self.planner)
        with self._autocast():
            logits = packed_logits(self.model, tokens, positions, rows, attention)
        self.attention_kinds |= attention.kinds
        return logits, attention.take_kept()

    def _hidden(
        self, run: Callable[[], tuple[Tensor, KeysAndValues]], layer: nn.Module
    ) -> tuple[Tensor, KeysAndValues]:
        """Run the model, and return the output layer's input. The layer itself gets zero rows."""
        given = []

        def intercept(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            given.append(inputs[0][0])
            return inputs[0][:, :0]

        with layer.register_forward_pre_hook(intercept):
            _, kept = run()
        return given[0], kept


@cache
def _under_autocast(kind: Any) -> type[nn.Module]:
    """Subclass an MoE experts module to cast to bfloat16: autocast misses its grouped products."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(experts: nn.Module, hidden_states: Tensor, *inputs: Tensor, **named: Tensor) -> Any:
        if torch.is_autocast_enabled(hidden_states.device.type):
            weights = experts.named_parameters(recurse=False)
            experts, hidden_states = copy(experts), hidden_states.bfloat16()
            vars(experts)["_parameters"] = {name: each.bfloat16() for name, each in weights}
        return kind.forward(experts, hidden_states, *inputs, **named)

    return type(kind.__name__, (kind,), {"forward": forward})


def _ends_in_a_linear_layer(model: PreTrainedModel, tokens: Tensor) -> bool:
    """Whether the logits are the linear output layer's own. Some families scale or cap them."""
    layer, outputs = model.get_output_embeddings(), []
    if type(layer) is not nn.Linear:
        return False
    with layer.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
        logits = model(input_ids=tokens, use_cache=False).logits
    return len(outputs) == 1 and torch.equal(outputs[0], logits)
