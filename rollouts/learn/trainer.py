"""Gradient steps. Each is the same however its batch is cut, into micro-batches or among ranks."""

from collections.abc import Callable, Sequence
from math import ceil, isfinite
from pathlib import Path

import torch

from rollouts.config import TrainConfig
from rollouts.learn import checkpoints
from rollouts.learn.examples import Example, StepMetrics
from rollouts.learn.objectives import PolicyTokens, supervised
from rollouts.learn.output_layer import Objective
from rollouts.learn.packing import Tree
from rollouts.learn.ranks import Ranks, whole
from rollouts.learn.tree_model import TreeModel
from rollouts.models.loading import HOST, chosen_dtype, load_model, load_tokenizer

_ALONE = Ranks()
_FILLER = Example(token_ids=[0, 0], targets=[1])
"""Ranks run their passes together, so one that has run out of trees runs this, with no loss."""


class Trainer:
    def __init__(
        self,
        folder: Path,
        config: TrainConfig,
        temperature: float,
        device: torch.device,
        ranks: Ranks = _ALONE,
    ) -> None:
        self._trees = TreeModel(load_model(folder, device if ranks.size == 1 else HOST))
        self._model = self._trees.model
        ranks.shard(self._trees, device)
        self.tokenizer = load_tokenizer(folder)
        self.max_context: int | None = getattr(self._model.config, "max_position_embeddings", None)
        self._temperature, self._device, self._ranks = temperature, device, ranks
        self.start_optimizer(config)

    def start_optimizer(self, config: TrainConfig) -> None:
        self._optimizer = torch.optim.AdamW(self._model.parameters(), weight_decay=0.0, fused=True)
        self.configure(config)

    def configure(self, config: TrainConfig) -> None:
        self._config = config
        self._trees.dtype = chosen_dtype(config.dtype, self._device)
        self._trees.checkpoint_activations(config.activation_checkpointing)
        for group in self._optimizer.param_groups:
            group["lr"] = config.learning_rate

    def imitate(self, examples: Sequence[Example]) -> StepMetrics:
        """One supervised step, on the mean loss of the targets."""
        tokens = sum(len(example.targets) for example in examples)
        loss, _ = self._accumulate(examples, 1.0, lambda _: supervised, tokens)
        norm = self._step()
        return StepMetrics(
            loss_tokens=tokens, loss=loss, grad_norm=norm, skipped=not isfinite(norm)
        )

    def update(self, examples: Sequence[Example], sampled_tokens: int) -> StepMetrics:
        """One step on the policy loss, divided by the `sampled_tokens` of the whole batch."""

        def tokens_of(numbers: list[int], device: torch.device) -> PolicyTokens:
            return PolicyTokens([examples[number] for number in numbers], self._config, device)

        loss, passes = self._accumulate(
            examples,
            self._temperature,
            lambda tree: tokens_of(tree.numbers, self._device).loss,
            sampled_tokens,
        )
        every = tokens_of([number for numbers, _ in passes for number in numbers], HOST)
        return every.metrics(torch.cat([logprobs for _, logprobs in passes]), loss, self._step())

    def save(self, folder: Path) -> None:
        checkpoints.save_weights(self._model, self.tokenizer, folder, self._ranks)

    def save_optimizer(self, folder: Path) -> None:
        checkpoints.save_optimizer(self._model, self._optimizer, folder, self._ranks)

    def load_optimizer(self, folder: Path) -> None:
        checkpoints.load_optimizer(self._model, self._optimizer, folder)

    def move_to(self, device: torch.device) -> None:
        """The weights and the optimizer. They must be back on the trainer's own for a step."""
        states = [self._optimizer.state.pop(each, {}) for each in self._model.parameters()]
        self._trees.to(device)
        self._optimizer.param_groups[0]["params"] = parameters = list(self._model.parameters())
        for parameter, state in zip(parameters, states, strict=True):
            self._optimizer.state[parameter] = {key: state.pop(key).to(device) for key in [*state]}

    def _accumulate(
        self,
        examples: Sequence[Example],
        temperature: float,
        objective_of: Callable[[Tree], Objective],
        divisor: int,
    ) -> tuple[float, list[tuple[list[int], torch.Tensor]]]:
        """The loss, and for each tree of any rank its examples' numbers and log-probabilities."""
        total, passes = 0.0, []
        for tree in self._own_trees(examples):
            if tree is None:
                [filler] = self._trees.pack([_FILLER], 1)
                self._trees(filler, 1.0, lambda logprobs, _: 0 * logprobs.sum())[0].backward()
                continue
            loss, logprobs = self._trees(tree, temperature, objective_of(tree))
            (loss / divisor).backward()
            total += loss.item() / divisor
            passes.append((tree.numbers, logprobs.to(HOST)))
        totals, all_passes = zip(*self._ranks.gather((total, passes)), strict=True)
        return sum(totals), [each for passes in all_passes for each in passes]

    def _own_trees(self, examples: Sequence[Example]) -> list[Tree | None]:
        own, size = self._ranks
        limit = self._config.micro_batch_tokens
        trees = self._trees.pack(examples, limit)
        if len(trees) < size:
            trees = self._trees.pack(examples, ceil(sum(len(e.tokens) for e in trees) / size))
        trees.sort(key=lambda tree: -len(tree.tokens))  # so that passes side by side take as long
        return [*trees, *[None] * (-len(trees) % size)][own::size]

    def _step(self) -> float:
        """Returns the gradient's norm. If that is not finite, nothing has changed."""
        parameters = list(self._model.parameters())
        norm = whole(torch.nn.utils.clip_grad_norm_(parameters, self._config.max_grad_norm)).item()
        if isfinite(norm):
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm
