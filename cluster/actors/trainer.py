"""A trainer rank's process. It imports torch only once it runs, so the driver never does."""

import gc
from collections.abc import Mapping, Sequence

from msgspec.structs import replace
from ray.util import get_node_ip_address

from cluster.placement import Share
from cluster.transfer import Parcel, fetched, sending
from rollouts.agent.chat import ChatFormat
from rollouts.cold_start.demonstrations import Demonstration
from rollouts.config import Config
from rollouts.learn.examples import Example, Lesson, Segment, StepMetrics


class TrainerActor:
    MALLOC = ("hugetlb=1", "arena_max=1", "mmap_max=0", f"trim_threshold={2**40}")
    """Or on a CPU, each micro-batch would fault in the pages that the last one gave back."""

    async def start(self, config: Config, share: Share) -> None:
        import torch

        from rollouts.learn.ranks import Ranks
        from rollouts.models.loading import best_device

        torch.set_num_threads(share.threads)
        self._config, self._device, self._ranks = config, best_device(), Ranks()
        self._shares_gpu = 0 < share.gpus < 1
        takes_turns = self._shares_gpu and config.schedule.placement == "colocated"
        self._leaves = takes_turns if config.train.free_memory is None else config.train.free_memory
        self._version: int | None = None

    async def convene(self) -> tuple[str, int]:
        """For rank 0: where the others are to meet it."""
        from rollouts.learn.ranks import listen

        self._listener = listen(get_node_ip_address())
        host, port, *_ = self._listener.getsockname()
        return host, port

    async def join(self, rank: int, size: int, meeting: tuple[str, int]) -> None:
        from rollouts.learn.ranks import Ranks, join

        self._ranks = Ranks(rank, size)
        join(self._ranks, get_node_ip_address(), meeting, None if rank else self._listener)

    async def meet_teachers(
        self, student: Parcel, teachers: Mapping[int, Parcel], max_context: int, servers_too: bool
    ) -> None:
        """None of these parcels needs its weights."""
        from rollouts.distill.faculty import Faculty
        from rollouts.models.loading import load_tokenizer

        async with fetched(student) as folder:
            self._faculty = Faculty(self._config, load_tokenizer(folder), self._device)
        await self._faculty.examine(
            lambda number: fetched(teachers[number]), max_context, servers_too
        )

    async def score(
        self, lessons: Mapping[Segment, Lesson], teachers: Mapping[int, Parcel]
    ) -> dict[Segment, list[float]]:
        from rollouts.models.loading import give_back_memory

        scores = await self._faculty.score(lessons, lambda number: fetched(teachers[number]))
        if self._config.train.kind == "own":
            give_back_memory()
        return scores

    async def take_up(self, version: int, weights: Parcel, optimizer: Parcel | None) -> None:
        """It reads nothing if it made that version itself."""
        from rollouts.learn.trainer import Trainer

        config = self._config
        if self._version == version:
            if self._leaves:
                self._trainer.move_to(self._device)
            return
        async with fetched(weights) as folder:
            self._trainer: Trainer = Trainer(
                folder, config.train, config.sampling.temperature, self._device, self._ranks
            )
        if optimizer:
            async with fetched(optimizer) as folder:
                self._trainer.load_optimizer(folder)
        self._version = version

    async def imitate(self, step: int, batch: Sequence[Demonstration]) -> StepMetrics:
        """The cold start has an optimizer of its own, which ends with it."""
        trainer, train, cold = self._trainer, self._config.train, self._config.cold_start
        if not step:
            trainer.start_optimizer(replace(train, learning_rate=cold.learning_rate))
            self._chat = ChatFormat(trainer.tokenizer)
        examples = (each.examples(self._chat, trainer.max_context) for each in batch)
        metrics = trainer.imitate([example for each in examples for example in each])
        if step == cold.steps - 1:
            trainer.start_optimizer(train)
        return metrics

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

    async def stand_back(self) -> None:
        """Leave the device to an engine that shares it, or to a trainer of the user's."""
        from rollouts.models.loading import HOST, give_back_memory

        if self._config.train.kind != "embedded":
            self._version = None
            del self._trainer
            gc.collect()
        elif self._leaves:
            self._trainer.move_to(HOST)
        elif not self._shares_gpu:
            return
        give_back_memory()
