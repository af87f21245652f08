"""Gradient steps. A step is the same however its batch is cut into micro-batches."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from rollouts.config import TrainConfig
from rollouts.errors import RunError
from rollouts.learn.examples import Example, Gap, StepMetrics
from rollouts.learn.loss import policy_loss, ratio_gate
from rollouts.learn.packing import pack, prepare_for_packs, target_logprobs
from rollouts.models.loading import load_model, load_tokenizer

OPTIMIZER_FILE = "adamw.safetensors"


class Trainer:
    def __init__(
        self, folder: Path, config: TrainConfig, temperature: float, device: torch.device
    ) -> None:
        self._model = load_model(folder, device)
        prepare_for_packs(self._model)
        self.tokenizer = load_tokenizer(folder)
        self._config = config
        self._temperature = temperature
        self._optimizer = self._new_optimizer(config.learning_rate)

    def cold_start(self, batches: Iterable[Sequence[Example]], learning_rate: float) -> list[float]:
        """One supervised step for each batch, with an optimizer of its own. Returns the losses."""
        optimizer = self._new_optimizer(learning_rate)
        losses = []
        for batch in batches:
            tokens = sum(len(example.targets) for example in batch)
            total = 0.0
            for tree in pack(self._model, batch, self._config.micro_batch_tokens):
                loss = -target_logprobs(self._model, tree, temperature=1.0).sum() / tokens
                loss.backward()
                total += loss.item()
            self._step(optimizer)
            losses.append(total)
        return losses

    def update(self, examples: Sequence[Example], sampled_tokens: int) -> StepMetrics:
        """One step on the policy loss, divided by the `sampled_tokens` of the whole batch."""
        total, log_ratios, fresh = 0.0, [], []
        for tree in pack(self._model, examples, self._config.micro_batch_tokens):
            new = target_logprobs(self._model, tree, self._temperature)
            old = new.new_tensor([value for each in tree.examples for value in each.logprobs])
            advantages = [each.advantage for each in tree.examples for _ in each.targets]
            loss = policy_loss(new - old, new.new_tensor(advantages), self._config) / sampled_tokens
            loss.backward()
            total += loss.item()
            log_ratios.append(new.detach() - old)
            for each in tree.examples:
                fresh += [False] * (len(each.targets) - each.fresh) + [True] * each.fresh
        log_ratio = torch.cat(log_ratios)
        gaps = log_ratio[log_ratio.new_tensor(fresh, dtype=torch.bool)].abs()
        return StepMetrics(
            loss=total,
            grad_norm=self._step(self._optimizer),
            loss_tokens=len(log_ratio),
            gated_tokens=int((~ratio_gate(log_ratio, self._config)).sum()),
            mean_abs_log_ratio=log_ratio.abs().mean().item(),
            logprob_gap=Gap(len(gaps), gaps.mean().item(), gaps.max().item())
            if len(gaps)
            else None,
        )

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def save_optimizer(self, folder: Path) -> None:
        state = {
            f"{name}/{key}": value
            for name, parameter in self._model.named_parameters()
            for key, value in self._optimizer.state.get(parameter, {}).items()
        }
        folder.mkdir(exist_ok=True)
        save_file(state, folder / OPTIMIZER_FILE)

    def load_optimizer(self, folder: Path) -> None:
        parameters = dict(self._model.named_parameters())
        with safe_open(folder / OPTIMIZER_FILE, "pt") as file:
            for label in file.offset_keys():
                name, _, key = label.rpartition("/")
                value = file.get_tensor(label).to(parameters[name].device, copy=True)
                self._optimizer.state[parameters[name]][key] = value

    def configure(self, config: TrainConfig) -> None:
        self._config = config
        for group in self._optimizer.param_groups:
            group["lr"] = config.learning_rate

    def _new_optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            self._model.parameters(), lr=learning_rate, weight_decay=0.0, fused=True
        )

    def _step(self, optimizer: torch.optim.Optimizer) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._config.max_grad_norm)
        if not norm.isfinite():
            raise RunError(
                "the gradient is not finite, so the step was not taken. "
                "Check the scale of the rewards, and the learning rate."
            )
        optimizer.step()
        optimizer.zero_grad()
        if self._model.device.type == "cuda":
            torch.cuda.empty_cache()  # a colocated engine needs the room next
        return norm.item()
