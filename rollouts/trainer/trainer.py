"""Gradient steps. Each is the same however its batch is cut, into micro-batches or among ranks."""

import gc
from collections.abc import Sequence
from itertools import zip_longest
from math import isfinite
from pathlib import Path

import torch
from torch import Tensor

from rollouts.config.schema import Config, TrainConfig
from rollouts.models.devices import is_out_of_memory, synchronize
from rollouts.models.fusion import FUSED_DEVICES
from rollouts.models.loading import chosen_dtype, empty_caches, load_tokenizer
from rollouts.models.memory_plan import DeviceUsers
from rollouts.models.published import WeightFiles
from rollouts.models.sizes import plan_for
from rollouts.models.untrained import UntrainedParts, read_untrained
from rollouts.trainer import checkpoints
from rollouts.trainer.masked_attention import MaskedAttention
from rollouts.trainer.micro_batches import MicroBatches, OutOfMemory
from rollouts.trainer.objectives import PolicyTokens, step_metrics, supervised
from rollouts.trainer.output_layer import Objective
from rollouts.trainer.passes import Passes, merge_nestings, nesting_of
from rollouts.trainer.ranks import Ranks, whole
from rollouts.trainer.shares import own_share
from rollouts.trainer.speedups import speed_up
from rollouts.types.examples import Example, StepMetrics
from rollouts.types.memory_plan import MemoryPlan

_ALONE = Ranks()


class Trainer:
    def __init__(
        self,
        folder: Path,
        config: TrainConfig,
        temperature: float,
        device: torch.device,
        ranks: Ranks = _ALONE,
        plan: MemoryPlan | None = None,
        publishes: bool = False,
    ) -> None:
        """Without a `plan`, the trainer assumes that it has the device to itself.

        Rank 0, and any other that `publishes`, keeps the parts of the model that are not trained.
        """
        plan = plan or plan_for(
            folder, Config(train=config), device, DeviceUsers(engines=0, ranks=1)
        )
        self.micro_batches = MicroBatches(plan.micro_batch_tokens, plan.activation_tokens)
        """The micro-batch sizes, which shrink when memory runs out."""
        self.notices: list[str] = []
        self._trees = ranks.load(folder, device, chosen_dtype(config.dtype, device))
        self._model = self._trees.model
        is_whole = publishes or not ranks.own
        self._untrained = read_untrained(self._model, folder) if is_whole else UntrainedParts()
        self.tokenizer = load_tokenizer(folder)
        self.max_context: int | None = getattr(self._model.config, "max_position_embeddings", None)
        self._temperature, self._device, self._ranks = temperature, device, ranks
        self._files, self._is_fused = WeightFiles(device), False
        self._snapshot: checkpoints.TrainerState | None = None
        self.start_optimizer(config)

    def start_optimizer(self, config: TrainConfig) -> None:
        self._optimizer = torch.optim.AdamW(self._model.parameters(), weight_decay=0.0, fused=True)
        self.configure(config)

    def configure(self, config: TrainConfig) -> None:
        self._config, trees = config, self._trees
        if self._ranks.size == 1:  # shards keep the dtype that they were loaded for
            trees.dtype = chosen_dtype(config.dtype, self._device)
        for group in self._optimizer.param_groups:
            group["lr"] = config.learning_rate
        may_fuse = self._device.type in FUSED_DEVICES and trees.dtype == torch.bfloat16
        if self._is_fused != (fuses := config.fused and may_fuse):
            self._is_fused, trees.planner = fuses, MaskedAttention
            trees.compile_parts(False)
            # A sharded model is not compiled: a trial that failed midway would break it.
            self.notices += speed_up(trees, compiles=self._ranks.size == 1) if fuses else []

    @property
    def micro_batch_tokens(self) -> int:
        """The micro-batch size now in force. A step's floating-point rounding depends on it."""
        return self.micro_batches.within(self._config).tokens

    def sft_step(self, examples: Sequence[Example]) -> StepMetrics:
        """One supervised step, on the mean loss of the targets. Every rank gets all examples."""
        tokens = sum(len(example.targets) for example in examples)
        loss, _ = self._accumulate(own_share(examples, *self._ranks), 1.0, supervised, tokens)
        norm = self._step()
        return StepMetrics(
            loss_tokens=tokens, loss=loss, grad_norm=norm, skipped=not isfinite(norm)
        )

    def update(self, examples: Sequence[Example], sampled_tokens: int) -> StepMetrics:
        """One step on the policy loss, divided by the `sampled_tokens` of the whole batch.

        `examples` is this rank's share. The metrics are those of the whole batch.
        """
        if not any(self._ranks.gather(bool(examples))):
            return StepMetrics(loss_tokens=0, loss=0.0, grad_norm=0.0)
        tokens = PolicyTokens(examples, self._config, self._device)
        loss, logprobs = self._accumulate(examples, self._temperature, tokens.loss, sampled_tokens)
        return step_metrics(self._ranks.gather(tokens.sums(logprobs)), loss, self._step())

    def publish(self, file: Path | None, dtype: torch.dtype, is_for_server: bool) -> None:
        checkpoints.publish(self._model, self._untrained, self._files, file, dtype, is_for_server)

    def snapshot(self) -> checkpoints.TrainerState:
        """Snapshot the current weights and optimizer state, for another thread to save."""
        self._snapshot = checkpoints.TrainerState(
            self._model, self._untrained, self.tokenizer, self._optimizer, self._ranks
        )
        return self._snapshot

    def load_optimizer(self, folder: Path) -> None:
        checkpoints.load_optimizer(self._model, self._optimizer, self._ranks, folder)

    def move_to(self, device: torch.device) -> None:
        """Move the weights and optimizer state. They must be moved back before the next step."""
        if self._snapshot:
            self._snapshot.wait_until_on_host()
        states = [self._optimizer.state.pop(each, {}) for each in self._model.parameters()]
        self._trees.to(device, non_blocking=True)  # which makes their host memory pinned
        self._optimizer.param_groups[0]["params"] = parameters = list(self._model.parameters())
        for parameter, state in zip(parameters, states, strict=True):
            self._optimizer.state[parameter] = {
                key: state.pop(key).to(device, non_blocking=True) for key in [*state]
            }
        synchronize(self._device)

    def _accumulate(
        self, examples: Sequence[Example], temperature: float, objective: Objective, divisor: int
    ) -> tuple[float, Tensor]:
        """Accumulate gradients; return the loss and log-probabilities. On OOM, retry smaller."""

        def mean(logprobs: Tensor, places: Tensor) -> Tensor:
            return objective(logprobs, places) / divisor

        while True:
            sizes = self.micro_batches.within(self._config)
            try:
                return self._run(examples, temperature, mean, sizes)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._optimizer.zero_grad()
            gc.collect()
            empty_caches()
            longest = max((each.targets[-1] + 1 for each in examples), default=0)
            self.micro_batches = sizes.smaller(longest)
            if self._ranks.size > 1:  # the other ranks are stuck in a collective
                raise OutOfMemory(self.micro_batches)
            self.notices.append(self.micro_batches.notice())

    def _run(
        self,
        examples: Sequence[Example],
        temperature: float,
        objective: Objective,
        sizes: MicroBatches,
    ) -> tuple[float, Tensor]:
        trees = self._trees.pack(examples, sizes.tokens)
        trees.sort(key=lambda tree: -tree.held_tokens)  # so that the ranks' passes take equal time
        nesting = merge_nestings(self._ranks.gather(nesting_of(trees)))
        passes = Passes(self._trees, temperature, objective, sum(len(e.targets) for e in examples))
        for tree, children in zip_longest(trees, nesting):
            with self._trees.recomputing(bool(tree) and tree.held_tokens > sizes.activation_tokens):
                passes.run(tree, children, {})
        return sum(self._ranks.gather(passes.loss.item())), passes.logprobs

    def _step(self) -> float:
        """Take an optimizer step, unless the gradient norm is not finite. Returns that norm."""
        parameters = list(self._model.parameters())
        norm = whole(torch.nn.utils.clip_grad_norm_(parameters, self._config.max_grad_norm)).item()
        if isfinite(norm):
            if self._snapshot:
                self._snapshot.detach_from(self._model, self._optimizer)
                self._snapshot = None
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm
