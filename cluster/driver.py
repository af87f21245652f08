"""Carries out the scheduler's commands on Ray actors, and reports their events back to it.

It decides nothing. Commands for the engines run in the order given, and an update begins only
after those before it. Each worker's orders keep their order too.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import groupby
from typing import cast

from cluster.context import DriverContext
from cluster.engines import Engines
from cluster.episodes import Episodes
from cluster.evaluation_wait import bound_evaluation_wait
from cluster.feed import TaskFeed
from cluster.judging import Judging
from cluster.reconciler import NodeReconciler
from cluster.staging import Staging
from cluster.training import Training
from cluster.watch import watch
from rollouts.agent.reports import Report
from rollouts.analysis.wording import evaluation_line, memory_lines
from rollouts.base.mailbox import Mailbox
from rollouts.driver.metrics.scalars import evaluation_scalars
from rollouts.driver.trainer_link import RunStanding
from rollouts.scheduler import commands, events
from rollouts.store.keeping import prune
from rollouts.store.records import WriterStatus
from rollouts.types.tasks import Task

MEASURE_INTERVAL_S = 1.0
STOP_TIMEOUT_S = 3.0
LAST_WRITE_TIMEOUT_S = 1.0
"""How long a stopping run waits for a checkpoint that is being written. It starts no new one."""
ARCHIVE_EVERY = 4096
"""Also archive after this many trajectories, for runs whose updates are rare or absent."""

_Control = commands.PauseEngines | commands.StartUpdate | commands.LoadWeights
_Order = commands.RankTrajectory | commands.MoveTrajectory | commands.CancelTrajectory


class Driver:
    def __init__(self, context: DriverContext, feed: TaskFeed) -> None:
        self._context = context
        self._coordinator, self._progress = context.coordinator, context.progress
        self._feed = feed
        self._episodes = Episodes(context, self._on_reports, lambda n: self._engines.drop_client(n))
        staging = Staging(context)
        self._engines: Engines = Engines(
            context, self._dispatch, self._episodes.add_engine, staging
        )
        self._training = Training(context, self._dispatch, staging)
        self._judging = Judging(context, self._dispatch)
        self._reconciler = NodeReconciler(
            context,
            self._engines.run_engine,
            self._training.run_trainer,
            self._episodes.run_worker,
            self._engines.run_node,
        )
        self._controls: Mailbox[_Control] = Mailbox()
        self._draws: Mailbox[commands.DrawTask] = Mailbox()
        self._archive_due = asyncio.Event()
        self._end: asyncio.Future[commands.EndRun] = asyncio.get_running_loop().create_future()

    async def run(
        self, prelude: Callable[[], Awaitable[None]], unanswered: list[commands.Command]
    ) -> commands.EndRun:
        """Runs until the scheduler ends the run, something fails, or this is cancelled.

        `unanswered` has the commands that were still open when the previous driver stopped.
        """
        supervisor = self._context.supervisor
        try:
            return await supervisor.watch(self._work(prelude, unanswered))
        finally:
            supervisor.is_stopping = True
            await self._wind_down()
            await supervisor.close()
            await self._judging.close()

    async def _work(
        self, prelude: Callable[[], Awaitable[None]], unanswered: list[commands.Command]
    ) -> commands.EndRun:
        supervisor, coordinator = self._context.supervisor, self._coordinator
        supervisor.start(self._reconciler.run())
        supervisor.start(watch(self._context, lambda: self._engines.pool_shares))
        self._engines.start_local_actors()
        self._feed.synthesizers.start(supervisor)
        await self._judging.check()
        await prelude()
        for notice in await self._feed.check_generators():
            self._progress.warn(notice)
        self._progress.activity = f"loading {self._model_name()}"
        await self._plan_memory()
        is_behind = coordinator.has_checkpoint and not self._training.is_checkpointed
        if not coordinator.has_checkpoint or is_behind or self._engines.must_free_memory:
            await self._engines.pause(free_memory=True)
        if not coordinator.has_checkpoint:
            await self._training.make_first_version(self._feed)
        await self._engines.choose_source()
        if is_behind:
            await self._training.catch_up()
        if own_trainer := self._context.own_trainer:
            own_trainer.send(RunStanding(coordinator.scheduler.version))
        context = self._context
        await asyncio.to_thread(
            context.boards.open, context.config, context.run_dir, coordinator.run_id
        )
        await self._until_actors_ready()  # or the first one ready would get all the work
        for trajectory in coordinator.scheduler.running():
            self._episodes.begin(trajectory)
        self._dispatch([*unanswered, *coordinator.start(self._engines.open())])
        for loop in (self._control, self._draw, self._measure, self._archive, self._watch_writers):
            supervisor.start(loop())
        supervisor.start(self._training.batches.read_ahead())
        supervisor.start(bound_evaluation_wait(context, self._dispatch))
        end = await self._end
        coordinator.status.writers = await self._feed.writers()
        coordinator.record_status("ending", self._engines.pool_shares)
        await self._write_last_version()
        return end

    async def _write_last_version(self) -> None:
        await self._engines.pause(free_memory=False)
        self._progress.activity = "writing the last checkpoint"
        await self._training.checkpoints.until_written()
        while not self._training.is_checkpointed:  # again, if the trainer dies meanwhile
            await self._engines.pause(free_memory=True)
            await self._training.catch_up(writes=True)

    async def _until_actors_ready(self) -> None:
        while (len(self._engines.live), len(self._episodes.live)) != self._reconciler.size():
            await asyncio.sleep(0.02)

    async def _plan_memory(self) -> None:
        """Fixes the maximum context length, and prints the engines' and trainer's memory plans."""
        config, status = self._context.config, self._coordinator.status
        wanted, before = config.sampling.max_context, status.max_context
        loading = self._context.supervisor.start(self._training.load_beside_engines())
        facts = await asyncio.shield(self._engines.facts)
        self._progress.say(f"loaded {self._model_name()} {facts.where}")
        status.max_context, notice = facts.max_context(wanted, before)
        await asyncio.shield(loading)
        await self._training.check()
        trainer = self._training.plan if config.train.kind == "embedded" else None
        if trainer and (most := max(before, trainer.trainable_tokens)) < status.max_context:
            notice = f"contexts end at {most:,} tokens: the trainer has memory for no more"
            status.max_context = most
        if status.max_context < before:
            notice = f"tokens past the first {status.max_context:,} of a context are not trained"
        self._episodes.max_context.set_result(status.max_context)
        await self._until_actors_ready()
        timings = self._coordinator.timings
        timings.token_bytes, timings.plan = facts.token_bytes, facts.plan
        timings.host_pool_bytes = await self._engines.host_pool_bytes()
        for line in filter(None, [*memory_lines(facts, timings.host_pool_bytes, trainer), notice]):
            self._progress.say(line)

    def _model_name(self) -> str:
        context = self._context
        return (
            "the run's weights" if self._coordinator.has_checkpoint else context.config.model.name
        )

    def _on_reports(self, reports: list[Report]) -> None:
        decided = self._coordinator.submit(reports)
        for report in reports:
            if isinstance(report, events.TrajectoryFinished):
                self._episodes.release(report.trajectory)
                # Not during an update, where this would hide a trainer that keeps dying.
                if not self._coordinator.scheduler.is_training:
                    self._context.supervisor.note_progress()
            elif isinstance(report, events.AttemptFailed):
                self._progress.warn(f"an attempt failed: {report.reason}", f"t{report.trajectory}")
            elif isinstance(report, events.EngineLost):
                self._episodes.remove_engine(report.engine)
                self._engines.kill(report.engine)
        self._dispatch(decided)

    def _dispatch(self, decided: Iterable[commands.Command]) -> None:
        if self._context.supervisor.is_stopping:
            return  # the commands are committed, so a resumed run will carry them out
        for command in decided:
            match command:
                case commands.DrawTask():
                    self._draws.put(command)
                case commands.StartTrajectory():
                    self._episodes.begin(command.trajectory)
                case commands.JudgeGroup():
                    self._context.supervisor.start(self._judging.judge(command))
                case commands.ReleaseTrajectory():
                    self._training.batches.expect(command.trajectory)
                case commands.SettleTrajectory():
                    self._training.batches.forget(command.trajectory)
                    self._episodes.release(command.trajectory)
                    if command.trajectory % ARCHIVE_EVERY == ARCHIVE_EVERY - 1:
                        self._archive_due.set()
                case _ if isinstance(command, _Order):
                    self._episodes.forward(command)
                case _ if isinstance(command, _Control):
                    self._controls.put(command)
                case commands.RecordEvaluation():
                    self._report_evaluation(command)
                case commands.EndRun() if not self._end.done():
                    self._end.set_result(command)
        self._episodes.assign()

    def _report_evaluation(self, command: commands.RecordEvaluation) -> None:
        name, results = (
            self._context.config.tasks[command.source].name,
            self._coordinator.status.evaluations,
        )
        result = next(each for each in reversed(results) if each.source == name)
        self._progress.say(evaluation_line(result, name))
        self._context.boards.write(result.version, evaluation_scalars(result))

    async def _draw(self) -> None:
        while True:
            draws = await self._draws.take()
            for draw in draws:
                if draw.source in self._feed.written:  # it may wait, and must hold up no other
                    self._context.supervisor.start(self._draw_written(draw))
            draws = [each for each in draws if each.source not in self._feed.written]
            tasks = await asyncio.gather(*(self._feed.task(e.source, e.index) for e in draws))
            self._dispatch(self._coordinator.tasks_drawn(zip(draws, tasks, strict=True)))

    async def _draw_written(self, draw: commands.DrawTask) -> None:
        coordinator = self._coordinator
        drawn = await self._feed.draw_written(draw.source, draw.index)
        if isinstance(drawn, Task):
            self._dispatch(coordinator.tasks_drawn([(draw, drawn)]))
        else:
            self._dispatch(coordinator.submit([events.TaskMissed(draw.group, draw.index, drawn)]))

    async def _watch_writers(self) -> None:
        status = self._coordinator.status
        while self._feed.written:
            writers = await self._feed.writers()
            for name, each in writers.items():
                if each.problem and not status.writers.get(name, WriterStatus()).problem:
                    self._progress.warn(f"the writer of {name}: {each.problem}")
            status.writers = writers
            await asyncio.sleep(MEASURE_INTERVAL_S)

    async def _control(self) -> None:
        def kind(command: _Control) -> object:
            return command.version if isinstance(command, commands.LoadWeights) else id(command)

        while True:
            for _, alike in groupby(await self._controls.take(), key=kind):
                first, *others = alike
                match first:
                    case commands.PauseEngines():
                        await self._engines.pause(first.free_memory, first.only_shared)
                    case commands.StartUpdate():
                        self._context.supervisor.start(self._training.update(first))
                    case commands.LoadWeights():
                        await self._load(cast("list[commands.LoadWeights]", [first, *others]))

    async def _load(self, loads: list[commands.LoadWeights]) -> None:
        context, version = self._context, loads[0].version
        await self._engines.load(loads)
        self._progress.activity = f"sampling with version {version}"
        # Pruning is safe now, because no engine can still be reading an older version.
        saved = min(version, self._coordinator.checkpoint_version)
        prune(context.run_dir, saved, context.config, self._coordinator.status)
        self._archive_due.set()

    async def _archive(self) -> None:
        while await self._archive_due.wait():
            self._archive_due.clear()
            await self._coordinator.archive()

    async def _measure(self) -> None:
        while True:
            await self._engines.measure()
            await asyncio.sleep(MEASURE_INTERVAL_S)

    async def _wind_down(self) -> None:
        """Stores what has been sampled, as far as the actors and the store still respond."""
        self._progress.activity = "stopping"
        with suppress(Exception):
            async with asyncio.timeout(STOP_TIMEOUT_S):
                await self._engines.pause(free_memory=False)
                await self._engines.measure()
        with suppress(Exception):
            async with asyncio.timeout(STOP_TIMEOUT_S):
                await self._engines.leave()
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_TIMEOUT_S):
                await self._episodes.stop()
        with suppress(Exception):
            async with asyncio.timeout(LAST_WRITE_TIMEOUT_S):
                await self._training.checkpoints.until_written()
