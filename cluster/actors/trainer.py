"""The trainer's process."""

from collections.abc import Sequence
from functools import partial

from cluster.transfer import Parcel, fetched, sending
from rollouts.agent.chat import ChatFormat
from rollouts.agent.demonstrations import demonstration
from rollouts.config import Config
from rollouts.envs.protocol import Exchange
from rollouts.learn.examples import Example, StepMetrics


class TrainerActor:
    async def start(self, config: Config, threads: int) -> None:
        import torch

        from rollouts.learn.trainer import Trainer
        from rollouts.models.loading import best_device

        torch.set_num_threads(threads)
        self._load = partial(
            Trainer,
            config=config.train,
            temperature=config.sampling.temperature,
            device=best_device(),
        )
        self._version: int | None = None

    async def take_up(self, version: int, weights: Parcel, optimizer: Parcel | None) -> None:
        """It reads nothing if it made that version itself."""
        if self._version != version:
            async with fetched(weights) as folder:
                self._trainer = self._load(folder)
            if optimizer:
                async with fetched(optimizer) as folder:
                    self._trainer.load_optimizer(folder)
            self._version = version

    async def cold_start(
        self, batches: Sequence[Sequence[Sequence[Exchange]]], learning_rate: float
    ) -> list[float]:
        chat = ChatFormat(self._trainer.tokenizer)
        examples = ([demonstration(episode, chat) for episode in batch] for batch in batches)
        return self._trainer.cold_start(examples, learning_rate)

    async def update(self, examples: list[Example], sampled_tokens: int) -> StepMetrics:
        assert self._version is not None
        self._version += 1
        return self._trainer.update(examples, sampled_tokens)

    async def publish(self, weights: Parcel, optimizer: Parcel | None = None) -> None:
        async with sending(weights) as folder:
            self._trainer.save(folder)
        if optimizer:
            async with sending(optimizer) as folder:
                self._trainer.save_optimizer(folder)
