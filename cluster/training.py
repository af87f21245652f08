"""The run's trainer, as the driver sees it.

Every job names the version that it starts from, so any trainer can do it, or do it again. The
trainer writes to hidden folders, and only the driver gives them a version's name.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, aclosing, asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from cluster.context import Context, Dispatch
from cluster.feed import TaskFeed
from cluster.nodes import Actor, Seat
from cluster.team import Ranks, Team
from cluster.transfer import Parcel
from rollouts.cold_start.supply import Supply
from rollouts.durable import replacing, sync_tree
from rollouts.errors import RunError
from rollouts.learn.examples import Example, Lesson, Segment, StepMetrics
from rollouts.metrics.scalars import run_scalars, update_scalars
from rollouts.models.files import copy_model, require_weights
from rollouts.report.wording import cold_start_line, update_line
from rollouts.scheduler.commands import StartUpdate
from rollouts.store.batch import batch_of, examples_of, lessons_of
from rollouts.trainer_link import Standing


class Training:
    def __init__(self, context: Context, dispatch: Dispatch) -> None:
        self._context = context
        self._dispatch = dispatch
        self._team = Team(context.config.trainer_ranks, self._meet_teachers)

    async def run_trainer(self, actor: Actor, seat: Seat) -> None:
        await actor.start.remote(self._context.config, seat.share)
        await self._team.staff(actor, seat)

    async def check_teachers(self) -> None:
        """Each new set of ranks does that before its first job."""
        if self._context.config.teachers:
            await self._team.do(lambda _: asyncio.sleep(0))

    async def make_first_version(self, feed: TaskFeed) -> None:
        context, config = self._context, self._context.config

        async def job(ranks: Ranks) -> None:
            await self._take_up(ranks, 0, context.model)
            if config.cold_start.steps:
                await self._cold_start(ranks, feed)
            await self._publish(ranks, 0)

        if config.train.kind == "embedded" or config.cold_start.steps:
            await self._team.do(job)
        else:
            require_weights(context.model, "model.name")
            async with self._new_version(0) as [weights]:
                await asyncio.to_thread(copy_model, context.model, weights)
        context.coordinator.first_version_saved()

    async def update(self, command: StartUpdate) -> None:
        context, began = self._context, time.monotonic()
        with context.coordinator.view() as view:
            examples = examples_of(view, command)
            lessons = lessons_of(view, examples, context.config)
        scores = await self._score(lessons) if lessons else {}
        taught: dict[int, list[float]] = {}
        for (trajectory, _), logprobs in sorted(scores.items()):
            taught.setdefault(trajectory, []).extend(logprobs)
        context.progress.activity = f"training on {len(command.members)} trajectories"
        if context.own_trainer:
            await self._hand_out(command, taught)
            tokens = sum(len(each.targets) for each in examples.values())
            metrics, threads = StepMetrics(loss_tokens=tokens), 1
        else:
            batch = [replace(e, teacher_logprobs=scores.get(n, [])) for n, e in examples.items()]
            metrics, threads = await self._step(command, batch)
        update, decided = context.coordinator.update_finished(
            command, metrics, time.monotonic() - began, threads, taught
        )
        context.supervisor.note_progress()
        context.progress.say(update_line(update, context.config.updates))
        scalars = run_scalars(context.coordinator.status) | update_scalars(update)
        context.boards.write(update.version, scalars)
        if context.own_trainer:
            context.own_trainer.send(Standing(update.version))
        self._dispatch(decided)

    async def _cold_start(self, ranks: Ranks, feed: TaskFeed) -> None:
        context, cold, history = self._context, self._context.config.cold_start, []
        async with aclosing(Supply(context.config, context.material, feed)) as supply:
            for step in range(cold.steps):
                context.progress.count("cold start, steps", step, cold.steps)
                history.append(await ranks.all("imitate", step, await supply.batch(step)))
        if all(each.skipped for each in history):
            raise RunError("the cold start had no finite gradient. Check the model's weights.")
        context.progress.say(cold_start_line(history, cold.batch_size))

    async def _step(self, command: StartUpdate, batch: list[Example]) -> tuple[StepMetrics, int]:
        version = command.version

        async def job(ranks: Ranks) -> tuple[StepMetrics, int]:
            await self._take_up(ranks, version, self._context.run_dir.checkpoint(version))
            metrics = await ranks.all("update", batch, command.sampled_tokens)
            await self._publish(ranks, version + 1)
            return metrics, ranks.members[0][1].share.threads

        return await self._team.do(job)

    async def _hand_out(self, command: StartUpdate, taught: Mapping[int, list[float]]) -> None:
        context = self._context
        assert context.own_trainer
        with context.coordinator.view() as view:
            batch = batch_of(view, command, taught)
        async with self._new_version(command.version + 1) as [weights, state]:
            await context.own_trainer.offer(batch, weights, state)
            copy_model(context.run_dir.checkpoint(0), weights, weights=False)  # the tokenizer

    async def _score(self, lessons: Mapping[Segment, Lesson]) -> dict[Segment, list[float]]:
        """A teacher is always the same rank's, so that it is loaded on no other."""
        self._context.progress.activity = f"teachers score {len(lessons)} contexts"

        async def job(ranks: Ranks) -> list[dict[Segment, list[float]]]:
            size = len(ranks.members)
            return await ranks.each(
                lambda rank, actor, seat: actor.score.remote(
                    {key: each for key, each in lessons.items() if each.teacher % size == rank},
                    self._teachers(seat, weights=True),
                )
            )

        return {key: each for scores in await self._team.do(job) for key, each in scores.items()}

    async def _meet_teachers(self, ranks: Ranks) -> None:
        context = self._context
        if context.config.teachers:
            await ranks.each(
                lambda _, actor, seat: actor.meet_teachers.remote(
                    context.courier.model(seat, context.model, weights=False),
                    self._teachers(seat, weights=False),
                    context.coordinator.status.max_context,
                    not context.coordinator.has_started,  # later, a server is waited for
                )
            )

    def _teachers(self, seat: Seat, weights: bool) -> dict[int, Parcel]:
        courier, folders = self._context.courier, self._context.teachers
        return {number: courier.model(seat, each, weights) for number, each in folders.items()}

    async def _take_up(self, ranks: Ranks, version: int, weights: Path) -> None:
        model, optimizer = self._context.courier.model, self._context.run_dir.optimizer(version)
        await ranks.each(
            lambda _, actor, seat: actor.take_up.remote(
                version, model(seat, weights), model(seat, optimizer) if version else None
            )
        )

    async def _publish(self, ranks: Ranks, version: int) -> None:
        parcel = self._context.courier.parcel
        async with self._new_version(version) as folders:
            await ranks.each(
                lambda _, actor, seat: actor.publish.remote(*(parcel(seat, e) for e in folders))
            )
            await ranks.all("stand_back")

    @asynccontextmanager
    async def _new_version(self, version: int) -> AsyncIterator[list[Path]]:
        """Yields the hidden folders of its weights and, after version 0, its optimizer."""
        run_dir = self._context.run_dir
        folders = [run_dir.checkpoint(version), *([run_dir.optimizer(version)] if version else [])]
        with ExitStack() as stack:
            partials = [stack.enter_context(replacing(folder)) for folder in folders]
            for partial in partials:
                partial.mkdir()
            yield partials
            for partial in partials:  # aside, so that pieces go on being committed meanwhile
                await asyncio.to_thread(sync_tree, partial)
