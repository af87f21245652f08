"""A trainer rank's process. It imports torch only once it runs, so the driver never does."""

import asyncio
import gc
import time
from array import array
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace
from ray.util import get_node_ip_address

from cluster.actors import import_libraries
from cluster.placement import Share
from cluster.transfer import RemoteDir, fetched, sending, upload
from rollouts.base.shared_memory import SharedMemory
from rollouts.config.schema import Config, TrainConfig
from rollouts.config.values import moved_code
from rollouts.models.chat import ChatFormat
from rollouts.trainer.cold_start.demonstrations import Demonstration
from rollouts.trainer.micro_batches import MicroBatches
from rollouts.types.examples import BatchFacts, Example, ScoreRequest, Segment, StepMetrics
from rollouts.types.memory_plan import MemoryPlan

Parcels = list[Awaitable[list[Example]]]
"""References to the objects that together hold one rank's share of a batch."""
ScoreParcels = list[Awaitable[list[tuple[Segment, ScoreRequest]]]]
T = TypeVar("T")


class TrainerActor:
    MALLOC = ("hugetlb=1", "arena_max=1", "mmap_max=0", f"trim_threshold={2**40}")
    """Keeps freed memory. Otherwise, on a CPU, every micro-batch faults the same pages in again."""
    MAY_BLOCK = True
    """A rank waits for the others in collectives, without using a core."""

    async def start(self, config: Config, share: Share) -> None:
        import_libraries()
        import torch

        from rollouts.models.loading import best_device
        from rollouts.trainer.ranks import Ranks

        torch.set_num_threads(share.threads)
        self._config, self._device, self._ranks = config, best_device(), Ranks()
        self._share, self._outbox, self._leads_node = share, SharedMemory(), True
        self._code = AsyncExitStack()

    async def plan(self, model: RemoteDir) -> MemoryPlan:
        from rollouts.models.sizes import plan_for

        async with fetched(model) as folder:
            self._plan = plan_for(folder, self._config, self._device, self._share.users)
        return self._plan

    async def open_rendezvous(self) -> tuple[str, int]:
        """Called on rank 0. Returns the address at which the other ranks connect to it."""
        from rollouts.trainer.ranks import listen

        self._listener = listen(get_node_ip_address())
        host, port, *_ = self._listener.getsockname()
        return host, port

    async def join(
        self, rank: int, size: int, rendezvous: tuple[str, int], leads_node: bool
    ) -> None:
        from rollouts.trainer.ranks import Ranks, join

        self._ranks, self._leads_node = Ranks(rank, size), leads_node
        join(self._ranks, get_node_ip_address(), rendezvous, None if rank else self._listener)

    async def set_up_teachers(
        self,
        student: RemoteDir,
        teachers: Mapping[int, RemoteDir],
        max_context: int,
        servers_too: bool,
    ) -> None:
        """Sets up and checks the distillation teachers. No folder needs to hold weights."""
        from rollouts.models.loading import load_tokenizer
        from rollouts.trainer.distill.teachers import Teachers

        async with fetched(student) as folder:
            self._teachers = Teachers(self._config, load_tokenizer(folder), self._device)
        await self._teachers.examine(
            lambda number: fetched(teachers[number]), max_context, servers_too
        )

    async def score(
        self, requests: ScoreParcels, teachers: Mapping[int, RemoteDir]
    ) -> dict[Segment, Sequence[float]]:
        from rollouts.models.loading import empty_caches

        scores = await self._teachers.score(
            dict(await _fetched_share(requests)), lambda number: fetched(teachers[number])
        )
        if self._config.train.kind == "own":
            empty_caches()
        return {key: array("f", each) for key, each in scores.items()}

    async def load(
        self,
        weights: RemoteDir,
        optimizer: RemoteDir | None,
        reduced: MicroBatches | None,
        first: RemoteDir | None,
        needs_reference: bool,
    ) -> None:
        """`reduced` has smaller micro-batch sizes, if an earlier trainer ran out of memory.

        `first` has version 0, if that is needed and `weights` is a later one.
        """
        from rollouts.models.loading import empty_caches
        from rollouts.trainer.trainer import Trainer

        train, temperature = self._config.train, self._config.sampling.temperature
        loaded_for = replace(train, kl_weight=float(needs_reference))
        async with fetched(weights) as folder, fetched(first) if first else nullcontext() as base:
            self._trainer: Trainer = Trainer(
                *(folder, loaded_for, temperature, self._device, self._ranks, self._plan),
                publishes=self._leads_node,
                first=base,
            )
        self._trainer.configure(train)
        self._trainer.micro_batches = reduced or self._trainer.micro_batches
        if optimizer:
            async with fetched(optimizer) as folder:
                self._trainer.load_optimizer(folder)
        empty_caches()

    async def use_loss(self, name: str, code: RemoteDir) -> None:
        """Imports a user's loss, whose file is in `code`."""
        from rollouts.trainer.user_loss import load_loss

        if name not in self._trainer.user_losses:
            folder = await self._code.enter_async_context(fetched(code))
            own = moved_code(name, lambda file: str(folder / Path(file).relative_to(code.folder)))
            self._trainer.user_losses[name] = load_loss(own)

    async def reload_to_device(self) -> None:
        if self._plan.trainer_leaves:
            self._trainer.move_to(self._device)

    async def sft_step(self, step: int, batch: Sequence[Demonstration]) -> StepMetrics:
        """One step of the SFT cold start, whose optimizer is discarded after the last step."""
        trainer, train, cold = self._trainer, self._config.train, self._config.cold_start
        if not step:
            trainer.start_optimizer(replace(train, learning_rate=cold.learning_rate))
            self._chat = ChatFormat(trainer.tokenizer)
        examples = (each.examples(self._chat, trainer.max_context) for each in batch)
        metrics = trainer.sft_step([example for each in examples for example in each])
        if step == cold.steps - 1:
            trainer.start_optimizer(train)
        return metrics

    async def update(
        self, share: Parcels, sampled_tokens: int, facts: BatchFacts
    ) -> tuple[StepMetrics, int]:
        """Returns the step's metrics, and the micro-batch size in tokens."""
        metrics = self._trainer.update(await _fetched_share(share), sampled_tokens, facts)
        return metrics, self._trainer.micro_batch_tokens

    async def redo(
        self, share: Parcels, sampled_tokens: int, facts: BatchFacts, old: TrainConfig
    ) -> None:
        """Repeats a committed update, with the `old` settings that it was made with."""
        import torch

        torch.set_num_threads(old.threads or self._share.threads)
        self._trainer.configure(replace(old, fused=self._config.train.fused))
        self._trainer.update(await _fetched_share(share), sampled_tokens, facts)
        self._trainer.configure(self._config.train)
        torch.set_num_threads(self._share.threads)

    async def publish(
        self, file: Path | None, driver: RemoteDir | None, name: str
    ) -> dict[str, str]:
        """Writes the weights to `file`, on this node, and sends them to `driver` as `name`.

        A rank that is given neither only helps to gather them. Returns any other files' texts.
        """
        from rollouts.models.loading import chosen_dtype

        engine = self._config.engine
        file = file or (self._outbox.path if driver else None)
        dtype = chosen_dtype(engine.dtype, self._device)
        texts = self._trainer.publish(file, dtype, is_for_server=engine.kind != "embedded")
        if file and driver:
            await upload(file, driver, name)
        return texts

    async def snapshot(self, first: str) -> None:
        self._snapshot = self._trainer.snapshot(first)

    async def write(self, weights: RemoteDir, optimizer: RemoteDir | None = None) -> float:
        """Saves the last snapshot on a thread, so other calls go on. Returns the seconds taken."""
        snapshot = self._snapshot
        del self._snapshot

        def write(*folders: Path) -> float:
            began = time.monotonic()
            snapshot.write(*folders)
            return time.monotonic() - began

        async with AsyncExitStack() as stack:
            remote_dirs = filter(None, (weights, optimizer))
            folders = [await stack.enter_async_context(sending(each)) for each in remote_dirs]
            return await asyncio.to_thread(write, *folders)

    async def offload(self) -> list[str]:
        """Frees device memory for whatever shares the device. Returns the trainer's new notices."""
        from rollouts.models.loading import HOST, empty_caches

        notices, self._trainer.notices = self._trainer.notices, []
        if self._config.train.kind != "embedded":
            self._trainer.move_to(HOST)
            del self._trainer
            gc.collect()
        elif self._plan.trainer_leaves:
            self._trainer.move_to(HOST)
        elif not (self._device.type == "cuda" and self._share.users.engines):
            return notices
        empty_caches()
        return notices


async def _fetched_share(parcels: list[Awaitable[list[T]]]) -> list[T]:
    return [each for parcel in await asyncio.gather(*parcels) for each in parcel]
