"""The run's trainer, as the driver sees it.

Every job names the version that it starts from, so any trainer can do it, or do it again. The
trainer writes to hidden folders, and only the driver gives them a version's name.
"""

import asyncio
import time
from contextlib import ExitStack

from cluster.context import Context, Dispatch
from cluster.feed import TaskFeed
from cluster.nodes import Actor, Seat
from cluster.supervisor import Desk
from rollouts.durable import replacing, sync_tree
from rollouts.learn.examples import StepMetrics
from rollouts.report.wording import update_line
from rollouts.scheduler.commands import StartUpdate


class Training:
    def __init__(self, context: Context, dispatch: Dispatch) -> None:
        self._context = context
        self._dispatch = dispatch
        self._desk = Desk()

    async def run_trainer(self, actor: Actor, seat: Seat) -> None:
        await actor.start.remote(self._context.config, seat.share.threads)
        await self._desk.staff(actor, seat)

    async def make_first_version(self, feed: TaskFeed) -> None:
        context, cold = self._context, self._context.config.cold_start
        count = cold.steps * cold.batch_size
        solved = await asyncio.gather(*map(feed.solved_task, range(count)))
        batches = [solved[step :: cold.steps] for step in range(cold.steps)]

        async def job(actor: Actor, seat: Seat) -> None:
            await actor.take_up.remote(0, context.courier.model(seat, context.model), None)
            if batches:
                context.progress.activity = f"cold start on {count} solved tasks"
                losses = await actor.cold_start.remote(batches, cold.learning_rate)
                context.progress.say(
                    f"cold start: {cold.steps} steps on {count} solved tasks, "
                    f"loss {losses[0]:.2f} to {losses[-1]:.2f}"
                )
            await self._publish(actor, seat, 0)

        await self._desk.do(job)
        context.coordinator.first_version_saved()

    async def update(self, command: StartUpdate) -> None:
        context, version = self._context, command.version
        run_dir, courier = context.run_dir, context.courier
        context.progress.activity = f"training on {len(command.members)} trajectories"
        began, examples = time.monotonic(), context.coordinator.examples(command)

        async def job(actor: Actor, seat: Seat) -> tuple[StepMetrics, int]:
            optimizer = courier.model(seat, run_dir.optimizer(version)) if version else None
            weights = courier.model(seat, run_dir.checkpoint(version))
            await actor.take_up.remote(version, weights, optimizer)
            metrics = await actor.update.remote(examples, command.sampled_tokens)
            await self._publish(actor, seat, version + 1)
            return metrics, seat.share.threads

        metrics, threads = await self._desk.do(job)
        train_s = time.monotonic() - began
        update, decided = context.coordinator.update_finished(command, metrics, train_s, threads)
        context.supervisor.note_progress()
        context.progress.say(update_line(update, context.config.updates))
        self._dispatch(decided)

    async def _publish(self, actor: Actor, seat: Seat, version: int) -> None:
        run_dir, courier = self._context.run_dir, self._context.courier
        folders = [run_dir.checkpoint(version), *([run_dir.optimizer(version)] if version else [])]
        with ExitStack() as stack:
            partials = [stack.enter_context(replacing(folder)) for folder in folders]
            await actor.publish.remote(*(courier.parcel(seat, each) for each in partials))
            for partial in partials:  # aside, so that pieces go on being committed meanwhile
                await asyncio.to_thread(sync_tree, partial)
