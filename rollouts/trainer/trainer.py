"""Gradient steps. Each is the same however its batch is cut, into micro-batches or among ranks."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, zip_longest
from math import isfinite
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from rollouts.config.schema import Config, TrainConfig
from rollouts.config.values import is_code
from rollouts.models.devices import is_out_of_memory, synchronize
from rollouts.models.files import ADAPTER_CONFIG
from rollouts.models.fusion import FUSED_DEVICES
from rollouts.models.loading import chosen_dtype, empty_caches, load_tokenizer
from rollouts.models.lora import adapter_config, adapter_disabled, add_adapter
from rollouts.models.memory_plan import DeviceUsers
from rollouts.models.published import WeightFiles
from rollouts.models.sizes import plan_for
from rollouts.models.untrained import UntrainedParts, read_untrained
from rollouts.trainer import checkpoints
from rollouts.trainer.masked_attention import MaskedAttention
from rollouts.trainer.micro_batches import MicroBatches, OutOfMemory
from rollouts.trainer.objectives import PolicyTokens, supervised
from rollouts.trainer.output_layer import Objective
from rollouts.trainer.passes import Passes, merge_nestings, nesting_of
from rollouts.trainer.ranks import Ranks, whole
from rollouts.trainer.schedule import learning_rate
from rollouts.trainer.shares import minibatches_of, own_share
from rollouts.trainer.speedups import speed_up
from rollouts.trainer.step_metrics import step_metrics
from rollouts.trainer.tree_model import TreeModel
from rollouts.trainer.user_loss import UserLoss, load_loss
from rollouts.types.examples import BatchFacts, Example, StepMetrics
from rollouts.types.memory_plan import MemoryPlan

_ALONE, _ONLY_UPDATE = Ranks(), BatchFacts()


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
        first: Path | None = None,
    ) -> None:
        """Without a `plan`, the trainer assumes that it has the device to itself.

        Rank 0, and any other that `publishes`, keeps the parts of the model that are not trained.
        `first` has version 0, if `folder` does not, for an adapter's base and the KL's reference.
        """
        plan = plan or plan_for(
            first or folder, Config(train=config), device, DeviceUsers(engines=0, ranks=1)
        )
        self.micro_batches = MicroBatches(plan.micro_batch_tokens, plan.activation_tokens)
        """The micro-batch sizes, which shrink when memory runs out."""
        self.notices: list[str] = []
        self.user_losses: dict[str, UserLoss] = {}
        """By their names in a config. Any other is imported when it is first needed."""
        first, dtype = first or folder, chosen_dtype(config.dtype, device)
        self._has_adapter, self._reference = bool(config.lora_rank), None
        if rank := config.lora_rank:
            adapt = partial(add_adapter, rank=rank, alpha=config.lora_alpha or rank, folder=folder)
            self._trees, folder = ranks.load(first, device, dtype, adapt), first
        else:
            self._trees = ranks.load(folder, device, dtype)
            if config.kl_weight:
                self._reference = ranks.load(first, device, dtype).requires_grad_(False)
        self._model = self._trees.model
        is_whole = (publishes or not ranks.own) and not self._has_adapter
        self._untrained = read_untrained(self._model, folder) if is_whole else UntrainedParts()
        self.tokenizer = load_tokenizer(folder)
        self.max_context: int | None = getattr(self._model.config, "max_position_embeddings", None)
        self._temperature, self._device, self._ranks = temperature, device, ranks
        self._files, self._is_fused = WeightFiles(device), False
        self._snapshot: checkpoints.TrainerState | None = None
        self.start_optimizer(config)

    def start_optimizer(self, config: TrainConfig) -> None:
        self._optimizer = torch.optim.AdamW(self._trained(), weight_decay=0.0, fused=True)
        self.configure(config)

    def configure(self, config: TrainConfig) -> None:
        self._config, trees = config, self._trees
        if self._ranks.size == 1 and not self._has_adapter:  # or it keeps the dtype of its loading
            trees.dtype = chosen_dtype(config.dtype, self._device)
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

        def mean(logprobs: Tensor, places: Tensor) -> Tensor:
            return supervised(logprobs, places) / tokens

        passes = self._accumulate(self._trees, own_share(examples, *self._ranks), 1.0, mean)
        loss, norm = self._loss_of(passes), self._step(self._config.learning_rate, 0.0)
        return StepMetrics(
            loss_tokens=tokens, loss=loss, grad_norm=norm, skipped=not isfinite(norm)
        )

    def update(
        self, examples: Sequence[Example], sampled_tokens: int, facts: BatchFacts = _ONLY_UPDATE
    ) -> StepMetrics:
        """A step for each minibatch. `sampled_tokens` counts the whole batch's, in the loss or not.

        `examples` is this rank's share. The metrics are those of the whole batch.
        """
        config = self._config
        offset = sum(self._ranks.gather(len(examples))[: self._ranks.own])
        numbers = [
            n if e.trajectory is None else e.trajectory for n, e in enumerate(examples, offset)
        ]
        minibatch = minibatches_of(chain(*self._ranks.gather(numbers)), config.minibatches)
        if not (steps := len({*minibatch.values()})):
            return StepMetrics(loss_tokens=0, loss=0.0, grad_norm=0.0)
        count = (facts.trajectories or len(minibatch)) if config.means_sequences else sampled_tokens
        rate, sums, losses, norms = learning_rate(config, facts.version, facts.updates), [], [], []
        for step in range(steps):
            own = [
                replace(each, trajectory=number)
                for each, number in zip(examples, numbers, strict=True)
                if minibatch[number] == step
            ]
            tokens = PolicyTokens(own, config, count / steps, self._user_loss(), self._device)
            passes = self._policy_gradient(own, tokens)
            figures = tokens.figures(passes.logprobs, passes.entropies)
            sums += self._ranks.gather(figures.sums(not step, passes.routing_counts))
            losses.append(self._loss_of(passes))
            norms.append(self._step(rate, config.weight_decay))
        return step_metrics(sums, losses, norms, rate)

    def publish(self, file: Path | None, dtype: torch.dtype, is_for_server: bool) -> dict[str, str]:
        """Returns the texts of any other files that an engine needs, by their names."""
        if self._has_adapter:
            if file:
                checkpoints.publish_adapter(self._model, self._files, file)
            return {ADAPTER_CONFIG: adapter_config(self._model, "")}
        checkpoints.publish(self._model, self._untrained, self._files, file, dtype, is_for_server)
        return {}

    def snapshot(self, first: str = "") -> checkpoints.TrainerState:
        """Snapshot the current weights and optimizer state, for another thread to save.

        An adapter will name `first` as the folder of its base model.
        """
        adapter = adapter_config(self._model, first) if self._has_adapter else None
        self._snapshot = checkpoints.TrainerState(
            self._model, self._untrained, self.tokenizer, self._optimizer, self._ranks, adapter
        )
        return self._snapshot

    def load_optimizer(self, folder: Path) -> None:
        ranks = _ALONE if self._has_adapter else self._ranks
        checkpoints.load_optimizer(self._model, self._optimizer, ranks, folder)

    def move_to(self, device: torch.device) -> None:
        """Move the weights and optimizer state. They must be moved back before the next step."""
        if self._snapshot:
            self._snapshot.wait_until_on_host()
        states = [self._optimizer.state.pop(each, {}) for each in self._trained()]
        self._trees.to(device, non_blocking=True)  # which makes their host memory pinned
        if self._reference:
            self._reference.to(device, non_blocking=True)
        self._optimizer.param_groups[0]["params"] = parameters = self._trained()
        for parameter, state in zip(parameters, states, strict=True):
            self._optimizer.state[parameter] = {
                key: state.pop(key).to(device, non_blocking=True) for key in [*state]
            }
        synchronize(self._device)

    def _trained(self) -> list[torch.nn.Parameter]:
        return [each for each in self._model.parameters() if each.requires_grad]

    def _user_loss(self) -> UserLoss | None:
        if is_code(name := self._config.loss) and name not in self.user_losses:
            self.user_losses[name] = load_loss(name)
        return self.user_losses.get(name)

    def _policy_gradient(self, examples: Sequence[Example], tokens: PolicyTokens) -> Passes:
        @torch.no_grad()
        def logprobs(trees: TreeModel) -> Tensor:
            return self._accumulate(trees, examples, self._temperature, supervised).logprobs

        if self._config.kl_weight:
            with self._first_version() as trees:
                tokens.reference = logprobs(trees)
        if tokens.needs_trajectories:
            tokens.linearize(logprobs(self._trees))
        return self._accumulate(
            self._trees, examples, self._temperature, tokens.loss, tokens.entropy_weights
        )

    @contextmanager
    def _first_version(self) -> Iterator[TreeModel]:
        if self._reference:
            self._reference.dtype, self._reference.planner = self._trees.dtype, self._trees.planner
            yield self._reference
        else:
            with adapter_disabled(self._model):
                yield self._trees

    def _accumulate(
        self,
        model: TreeModel,
        examples: Sequence[Example],
        temperature: float,
        objective: Objective,
        entropy_weights: Tensor | None = None,
    ) -> Passes:
        """Runs the examples, and adds up their gradients. On OOM, retries with smaller passes."""
        targets = sum(len(each.targets) for each in examples)
        while True:
            sizes = self.micro_batches.within(self._config)
            try:
                passes = Passes(model, temperature, objective, targets, entropy_weights)
                self._run(model, examples, passes, sizes)
                return passes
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
        self, model: TreeModel, examples: Sequence[Example], passes: Passes, sizes: MicroBatches
    ) -> None:
        trees = model.pack(examples, sizes.tokens)
        trees.sort(key=lambda tree: -tree.held_tokens)  # so that the ranks' passes take equal time
        nesting = merge_nestings(self._ranks.gather(nesting_of(trees)))
        for tree, children in zip_longest(trees, nesting):
            is_large = bool(tree) and tree.held_tokens > sizes.activation_tokens
            with model.recomputing(is_large and torch.is_grad_enabled()):
                passes.run(tree, children, {})

    def _loss_of(self, passes: Passes) -> float:
        return sum(self._ranks.gather(passes.loss.item()))

    def _step(self, rate: float, weight_decay: float) -> float:
        """Take an optimizer step, unless the gradient norm is not finite. Returns that norm."""
        parameters = self._trained()
        if self._has_adapter:
            self._ranks.sum_gradients(parameters)
        norm = whole(torch.nn.utils.clip_grad_norm_(parameters, self._config.max_grad_norm)).item()
        if isfinite(norm):
            if self._snapshot:
                self._snapshot.detach_from(self._model, self._optimizer)
                self._snapshot = None
            for each in parameters if weight_decay else ():
                if each.ndim > 1:  # norms and biases do not decay
                    each.data.mul_(1 - rate * weight_decay)
            self._optimizer.param_groups[0]["lr"] = rate
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm
