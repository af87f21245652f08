"""The run's trainer, as the driver sees it.

An update is durable once its batch is committed to the store. Every job names the version that it
starts from. Ranks that lack that version load the newest checkpoint and replay the later updates.
So any trainer can do any job, and each trajectory affects the weights exactly once.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.structs import replace
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from cluster.actors.trainer import Parcels
from cluster.batches import BatchReader, committed_examples, put_score_requests, put_shares
from cluster.checkpointing import Checkpoints
from cluster.context import Dispatch, DriverContext
from cluster.feed import TaskFeed
from cluster.nodes import Actor, ActorSlot
from cluster.staging import Staging
from cluster.trainer_group import RankActors, TrainerGroup
from cluster.transfer import RemoteDir
from rollouts.analysis.wording import cold_start_line, update_line
from rollouts.base.durable import remove
from rollouts.base.errors import RunError
from rollouts.base.user_code import import_root
from rollouts.config.code_files import code_files
from rollouts.config.values import is_code
from rollouts.driver.metrics.scalars import detailed_scalars, run_scalars, update_scalars
from rollouts.driver.trainer_link import RunStanding
from rollouts.models.files import copy_model, require_weights, shard_file
from rollouts.scheduler.commands import StartUpdate
from rollouts.store.batch import scores_by_trajectory
from rollouts.store.stored_config import settings_of
from rollouts.trainer.cold_start.batches import SftBatches
from rollouts.trainer.micro_batches import MicroBatches, OutOfMemory
from rollouts.types.examples import BatchFacts, ScoreRequest, Segment, StepMetrics
from rollouts.types.memory_plan import MemoryPlan

T = TypeVar("T")


class _Step(NamedTuple):
    metrics: StepMetrics
    seconds: float
    threads: int = 1
    micro_batch_tokens: int | None = None
    to_checkpoint: RankActors | None = None
    """The ranks that hold a snapshot of the new version, if it is still to be written."""


class Training:
    def __init__(self, context: DriverContext, dispatch: Dispatch, staging: Staging) -> None:
        self.checkpoints = Checkpoints(context)
        self.batches = BatchReader(context.coordinator, context.config)
        self.plan: MemoryPlan | None = None
        self._context = context
        self._dispatch = dispatch
        self._staging = staging
        self._trainers = TrainerGroup(context.config.trainer_ranks, self._set_up_ranks)
        self._reduced: MicroBatches | None = None  # set once memory has run out

    async def run_trainer(self, actor: Actor, slot: ActorSlot) -> None:
        await actor.start.remote(self._context.config, slot.share)
        await self._trainers.add_rank(actor, slot)

    async def check(self) -> None:
        """Waits for the ranks' set-up, which plans their memory and checks the teachers."""
        if self._context.config.trainer_ranks:
            await self._trainers.do(lambda _: asyncio.sleep(0))

    async def load_beside_engines(self) -> None:
        """Where the engines leave it room, a new run's trainer loads and compiles while they do."""
        context, config = self._context, self._context.config

        async def job(ranks: RankActors) -> None:
            if self.plan and not self.plan.engine_leaves:
                await self._load(ranks, 0, context.model)

        # Teachers are checked against the longest context, which the engines have yet to report.
        if config.trainer_ranks and not (config.teachers or context.coordinator.has_checkpoint):
            await self._do(job)

    async def make_first_version(self, feed: TaskFeed) -> None:
        context, config = self._context, self._context.config

        async def job(ranks: RankActors) -> None:
            if ranks.version is None:
                await self._load(ranks, 0, context.model)
            if config.cold_start.steps:
                await self._cold_start(ranks, feed)
            remove(context.run_dir.checkpoint(0))  # left by ranks that died partway
            await self.checkpoints.snapshot(ranks)
            await self.checkpoints.write(ranks, 0)
            if ranks.members[0][1].share.gpus:  # pin both buffers now, not during an update
                await self._publish(ranks, -1)
                await self._publish(ranks, 0)
            await self._offload(ranks)

        if (
            config.train.kind == "embedded" and not config.train.lora_rank
        ) or config.cold_start.steps:
            await self._do(job)
        else:
            require_weights(context.model, "model.name")
            async with self.checkpoints.new_folders(0) as [weights]:
                await asyncio.to_thread(copy_model, context.model, weights)
        context.coordinator.checkpoint_saved(0)

    @property
    def is_checkpointed(self) -> bool:
        coordinator = self._context.coordinator
        return coordinator.checkpoint_version == coordinator.scheduler.version

    async def catch_up(self, writes: bool = False) -> None:
        """Makes the newest version available to the engines and, with `writes`, saves it."""
        version = self._context.coordinator.scheduler.version

        async def job(ranks: RankActors) -> None:
            await self._load_checkpoint(ranks, version)
            await self._publish(ranks, version)
            if writes:
                await self.checkpoints.until_written()  # that write may be of this version
                if not self.is_checkpointed:
                    await self._start_checkpoint(ranks, version)
            await self._offload(ranks)
            if writes or not self._context.published.is_used:
                await self.checkpoints.until_written()

        await self._do(job)

    async def update(self, command: StartUpdate) -> None:
        context, began = self._context, time.monotonic()
        coordinator, train = context.coordinator, context.config.train
        examples, score_requests = await self.batches.examples(command)
        scores = await self._score(score_requests) if score_requests else {}
        scored = scores_by_trajectory(scores)
        context.progress.activity = f"training on {len(command.members)} trajectories"
        if context.own_trainer:
            prepared_s = time.monotonic() - began
            tokens = sum(len(each.targets) for each in examples.values())
            step = _Step(StepMetrics(loss_tokens=tokens), await self._offer(command, scored))
        else:
            batch = [replace(e, teacher_logprobs=scores.get(n, [])) for n, e in examples.items()]
            shares = await put_shares(batch, train.ranks, train.minibatches)
            prepared_s = time.monotonic() - began
            step = await self._do(lambda ranks: self._step(ranks, command, shares))
        is_saved = not context.published.is_used
        update, decided = coordinator.update_finished(
            *(command, step.metrics, prepared_s + step.seconds, step.threads, scored),
            micro_batch_tokens=step.micro_batch_tokens,
            is_saved=is_saved,
        )
        if step.to_checkpoint:
            self.checkpoints.write_in_background(step.to_checkpoint, update.version)
        context.supervisor.note_progress()
        context.progress.say(update_line(update, context.config.updates))
        scalars = (
            run_scalars(coordinator.status) | update_scalars(update) | detailed_scalars(update)
        )
        context.boards.write(update.version, scalars)
        if context.own_trainer:
            context.own_trainer.send(RunStanding(update.version))
        self._dispatch(decided)

    async def _do(self, job: Callable[[RankActors], Awaitable[T]]) -> T:
        """Runs `job`. If the ranks run out of memory, new ones retry with smaller micro-batches."""

        async def shrink_on_oom(ranks: RankActors) -> T:
            try:
                return await job(ranks)
            except RayTaskError as error:
                if not isinstance(error.cause, OutOfMemory):
                    raise
                self._reduce(error.cause.args[0])
                raise RayError("a rank ran out of memory") from error
            except OutOfMemoryError:
                if self.plan:
                    sizes = MicroBatches(self.plan.micro_batch_tokens, self.plan.activation_tokens)
                    sizes = (self._reduced or sizes).within(self._context.config.train)
                    self._reduce(sizes.smaller(self._context.coordinator.status.max_context))
                raise

        return await self._trainers.do(shrink_on_oom)

    def _reduce(self, sizes: MicroBatches) -> None:
        self._reduced = sizes
        self._context.progress.say(f"the trainer {sizes.notice()}")

    async def _cold_start(self, ranks: RankActors, feed: TaskFeed) -> None:
        context, cold, history = self._context, self._context.config.cold_start, []
        async with aclosing(SftBatches(context.config, context.sft_data, feed)) as batches:
            for step in range(cold.steps):
                context.progress.count("cold start, steps", step, cold.steps)
                history.append(await ranks.all("sft_step", step, await batches.batch(step)))
        if all(each.skipped for each in history):
            raise RunError("the cold start had no finite gradient. Check the model's weights.")
        context.progress.say(cold_start_line(history, cold.batch_size))

    async def _step(self, ranks: RankActors, command: StartUpdate, shares: list[Parcels]) -> _Step:
        context, version = self._context, command.version + 1
        await self._load_checkpoint(ranks, command.version)
        await self._send_loss(ranks, context.config.train.loss)
        began, facts = (
            time.monotonic(),
            BatchFacts(len(command.members), version, context.config.updates),
        )
        metrics, tokens = await ranks.scatter("update", shares, command.sampled_tokens, facts)
        ranks.version, ended = version, time.monotonic()
        await self._publish(ranks, version)
        # One rank can snapshot from its offloaded copy. Several must gather on their GPUs first.
        if is_alone := len(ranks.members) == 1:
            await self._offload(ranks)
        if is_due := self.checkpoints.is_due(version):
            await self.checkpoints.snapshot(ranks)
        if not is_alone:
            await self._offload(ranks)
        if not context.published.is_used:
            await self.checkpoints.write(ranks, version)
        context.coordinator.timings.load_s += time.monotonic() - ended
        threads = ranks.members[0][1].share.threads
        to_checkpoint = ranks if is_due and context.published.is_used else None
        return _Step(metrics, ended - began, threads, tokens, to_checkpoint)

    async def _offer(self, command: StartUpdate, scored: Mapping[int, bytes]) -> float:
        context, began = self._context, time.monotonic()
        assert context.own_trainer
        batch = await self.batches.batch(command, scored)
        async with self.checkpoints.new_folders(command.version + 1) as [weights, state]:
            await context.own_trainer.offer(batch, weights, state)
            copy_model(context.run_dir.checkpoint(0), weights, weights=False)  # the tokenizer
        return time.monotonic() - began

    async def _score(
        self, score_requests: Mapping[Segment, ScoreRequest]
    ) -> dict[Segment, Sequence[float]]:
        self._context.progress.activity = f"teachers score {len(score_requests)} contexts"
        shares = await put_score_requests(score_requests, self._context.config.trainer_ranks)

        async def job(ranks: RankActors) -> list[dict[Segment, Sequence[float]]]:
            return await ranks.each(
                lambda rank, actor, slot: actor.score.remote(
                    shares[rank], self._teachers(slot, weights=True)
                )
            )

        return {
            key: each for scores in await self._trainers.do(job) for key, each in scores.items()
        }

    async def _set_up_ranks(self, ranks: RankActors) -> None:
        context = self._context

        def student(slot: ActorSlot) -> RemoteDir:
            return context.transfer.model(slot, context.model, weights=False)

        if context.config.train.kind == "embedded" or context.config.cold_start.steps:
            plans = await ranks.each(lambda _, actor, slot: actor.plan.remote(student(slot)))
            self.plan = min(plans, key=lambda plan: plan.trainable_tokens)
        if context.config.teachers:
            await ranks.each(
                lambda _, actor, slot: actor.set_up_teachers.remote(
                    student(slot),
                    self._teachers(slot, weights=False),
                    context.coordinator.status.max_context,
                    not context.coordinator.has_started,  # later, wait for a server instead
                )
            )

    def _teachers(self, slot: ActorSlot, weights: bool) -> dict[int, RemoteDir]:
        transfer, folders = self._context.transfer, self._context.teachers
        return {number: transfer.model(slot, each, weights) for number, each in folders.items()}

    async def _load_checkpoint(self, ranks: RankActors, version: int) -> None:
        if ranks.version == version:
            await ranks.all("reload_to_device")
            return
        context = self._context
        await self.checkpoints.until_written()
        saved = context.coordinator.checkpoint_version
        with context.coordinator.view() as view:
            updates = view.updates()[saved:version]
        had_kl = any(each.train.kl_weight for each in updates)
        await self._load(ranks, saved, context.run_dir.checkpoint(saved), had_kl)
        for update in updates:
            context.progress.say(f"making update {update.version} again, from its batch")
            examples = await committed_examples(context.run_dir, update, context.config)
            shares = await put_shares(examples, len(ranks.members), update.train.minibatches)
            await self._send_loss(ranks, (train := settings_of(update, context.config)).loss)
            await ranks.scatter("redo", shares, update.sampled_tokens, update.facts, train)
            ranks.version = update.version
            if self.checkpoints.is_required(update.version):
                await self._start_checkpoint(ranks, update.version)

    async def _load(
        self, ranks: RankActors, version: int, weights: Path, had_kl: bool = False
    ) -> None:
        train, first = self._context.config.train, self._context.run_dir.checkpoint(0)
        has_kl = had_kl or bool(train.kl_weight)
        needs_first = version and (has_kl or train.lora_rank)
        transfer, folder = self._context.transfer, self._context.run_dir.optimizer(version)

        def optimizer(rank: int, slot: ActorSlot) -> RemoteDir | None:
            if (own := folder / shard_file("adamw", rank, len(ranks.members))).exists():
                return transfer.remote_dir(slot, folder, [own])
            return transfer.model(slot, folder) if version else None

        await ranks.each(
            lambda rank, actor, slot: actor.load.remote(
                transfer.model(slot, weights),
                optimizer(rank, slot),
                self._reduced,
                transfer.model(slot, first) if needs_first else None,
                has_kl,
            )
        )
        ranks.version = version

    async def _send_loss(self, ranks: RankActors, name: str) -> None:
        if is_code(name):
            file, remote_dir = Path(name.rpartition(":")[0]), self._context.transfer.remote_dir
            await ranks.each(
                lambda _, actor, slot: actor.use_loss.remote(
                    name, remote_dir(slot, import_root(file), code_files(file))
                )
            )

    async def _publish(self, ranks: RankActors, version: int) -> None:
        if self._context.published.is_used:
            await self._staging.publish(ranks, version)

    async def _start_checkpoint(self, ranks: RankActors, version: int) -> None:
        await self.checkpoints.snapshot(ranks)
        self.checkpoints.write_in_background(ranks, version)

    async def _offload(self, ranks: RankActors) -> None:
        for notice in await ranks.all("offload"):
            self._context.progress.say(f"the trainer {notice}")
