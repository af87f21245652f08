"""Joins the scheduler to the store. A command leaves only after its cause is committed."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cache
from statistics import fmean

import msgspec
from msgspec import Raw
from msgspec.structs import astuple, replace

from rollouts.agent.episode import StartEpisode
from rollouts.agent.reports import PieceAdded, Report
from rollouts.config import Config, HarnessConfig, SourceConfig
from rollouts.engines.protocol import Measurement
from rollouts.envs.catalog import Bundle, bundle_of
from rollouts.envs.protocol import Task
from rollouts.judge.tournament import Verdict
from rollouts.kv.counters import KvCounters
from rollouts.learn.effort import Budgets, with_penalty
from rollouts.learn.examples import StepMetrics
from rollouts.scheduler import events
from rollouts.scheduler.commands import Command, DrawTask, StartUpdate
from rollouts.scheduler.config import SchedulerSpec
from rollouts.scheduler.ranking import Ranking
from rollouts.scheduler.work import Trajectory
from rollouts.seeds import derive_seed
from rollouts.store.recorder import (
    record_command,
    record_finish,
    record_piece,
    record_reward,
    record_teaching,
)
from rollouts.store.records import (
    GroupRecord,
    JournalEntry,
    RunState,
    SchedulerSnapshot,
    Timings,
    UpdateRecord,
)
from rollouts.store.recovery import restore_scheduler
from rollouts.store.tables import Edit, key
from rollouts.store.writer import StoreWriter

SNAPSHOT_EVENTS = 10_000
"""The fewest between two snapshots. With more pending work, they are further apart."""


class Coordinator:
    def __init__(self, config: Config, store: StoreWriter, ranking: Ranking | None = None) -> None:
        self._config = config
        self._store = store
        self.view = store.view
        with store.view() as view:
            self.status = view.status()
            self.timings = view.meta("timings", Timings)
            self.has_checkpoint = bool(view.checkpoint())
            self.scheduler = restore_scheduler(view, ranking)
            self._spec = view.meta("scheduler_spec", SchedulerSpec)
            self._snapshot_events = view.meta("snapshot", SchedulerSnapshot).events
            self._budgets = view.meta("budgets", Budgets) if config.effort.budgets else None
        self.has_started = False
        # With its place, so that a copy of the run leaves the original's sandboxes alone.
        self.run_id = f"{derive_seed(self.status.id, str(store.run_dir.path.resolve())):x}"
        self._opened_at = time.monotonic()
        self._started_at = self._opened_at - self.status.elapsed_s  # time while stopped is left out
        self._kv = {-1: self.status.kv}  # by engine, with those of earlier drivers as one
        self._failure: BaseException | None = None  # of a commit, which leaves this object ahead

    def resume(self, config: Config) -> list[Command]:
        """`config` is stored as the run's own. The commands ask again for what was on its way."""
        sources = enumerate(self._spec.sources)
        counts = {n: each.tasks // config.plays(n) for n, each in sources if each.tasks}
        with self._committing() as edit:
            status = self.status
            status.state, status.reason, status.updates = RunState.RUNNING, None, config.updates
            status.resumes += 1
            edit.put("meta", b"config", config)
            resumed = events.RunResumed(status.resumes, config.scheduler_spec(counts))
            return self._decide(edit, resumed)

    def put_back(self, config: Config) -> None:
        """Undo a resume whose settings have been refused. The scheduler hears at the next one."""
        with self._committing() as edit:
            edit.put("meta", b"config", config)
            self.status.updates = config.updates

    def start(self, engines: Iterable[int]) -> list[Command]:
        self.has_started = True
        self.status.setup_s += time.monotonic() - self._opened_at
        return self.submit([*map(events.EngineJoined, engines), events.RunStarted()])

    def submit(self, reports: Sequence[Report | events.Event]) -> list[Command]:
        commands: list[Command] = []
        with self._committing() as edit:
            for report in reports:
                if not isinstance(report, PieceAdded):
                    commands += self._decide(edit, report)
                elif self.scheduler.is_current(report.trajectory, report.attempt):
                    record_piece(edit, report, self.status)
        return commands

    def tasks_drawn(self, drawn: Iterable[tuple[DrawTask, Task]]) -> list[Command]:
        commands: list[Command] = []
        with self._committing() as edit:
            for draw, task in drawn:
                source = self._config.tasks[draw.source]
                # Every evaluation, and every harness, meets the same episodes, to be compared on.
                plays = self._config.plays(draw.source)
                same = ("eval", draw.source, draw.index // plays)
                episode = same if source.eval or plays > 1 else ("env", draw.group)
                group = GroupRecord(
                    source=draw.source,
                    source_name=source.name,
                    task=task,
                    env_seed=derive_seed(self._config.seed, *episode, bits=31),
                    harness=self._config.harness_for(draw.source, draw.index).name,
                    budget_tokens=self._budget_tokens(source, task),
                )
                edit.put("groups", key(draw.group), group)
                event = events.TaskDrawn(draw.group, draw.index, task.topic or task.id)
                commands += self._decide(edit, event)
        return commands

    def group_judged(self, group: int, verdicts: Sequence[Verdict]) -> list[Command]:
        with self._committing() as edit:
            judged = zip(self.scheduler.judging()[group].held, verdicts, strict=True)
            rewards = tuple(self._reward(edit, member, *verdict) for member, verdict in judged)
            return self._decide(edit, events.GroupJudged(group, rewards))

    def first_version_saved(self) -> None:
        with self._committing() as edit:
            edit.put("meta", b"checkpoint", self._store.run_dir.describe_version(0))
        self.has_checkpoint = True

    def update_finished(
        self,
        command: StartUpdate,
        metrics: StepMetrics,
        train_s: float,
        threads: int,
        teacher_logprobs: Mapping[int, list[float]] | None = None,
    ) -> tuple[UpdateRecord, list[Command]]:
        """Commit weights and an optimizer, which are on disk, with the trajectories they used."""
        update = UpdateRecord(
            version=command.version + 1,
            trajectories=tuple(member.trajectory for member in command.members),
            mean_reward=fmean(member.reward for member in command.members),
            sampled_tokens=command.sampled_tokens,
            timely_tokens=command.timely_tokens,
            elapsed_s=time.monotonic() - self._started_at,
            train_s=train_s,
            metrics=metrics,
            train=replace(self._config.train, threads=threads),
        )
        with self._committing(snapshot=True) as edit:
            status = self.status
            status.timely_tokens += update.timely_tokens
            status.goodput = status.timely_tokens / (update.elapsed_s - status.setup_s)
            edit.put("updates", key(update.version), update)
            run_dir, first = self._store.run_dir, self._store.run_dir.checkpoint(0)
            kept = [
                each for each in edit.checkpoint() if first in (run_dir.path / each.path).parents
            ]
            edit.put("meta", b"checkpoint", kept + run_dir.describe_version(update.version))
            if teacher_logprobs and not metrics.skipped:
                record_teaching(edit, teacher_logprobs)
            finished = events.UpdateFinished(update.version, metrics.skipped)
            return update, self._decide(edit, finished)

    def record_engines(self, measured: Sequence[Measurement]) -> list[Command]:
        for each in measured:
            self._kv[each.report.engine] = each.counters
            if each.step_times:
                self.timings.steps[each.report.engine] = each.step_times
        self._store.reclaim_readers()
        with self._committing() as edit:
            totals = zip(*map(astuple, self._kv.values()), strict=True)
            self.status.kv = KvCounters(*map(sum, totals))
            edit.put("meta", b"timings", self.timings)
            return [command for each in measured for command in self._decide(edit, each.report)]

    def archive(self) -> bool:
        return self._store.archive()

    def end(self, state: RunState, reason: str) -> None:
        with self._store.edit() as edit:
            if self._failure:
                self.status = edit.status()
            else:
                self._take_snapshot(edit)
            self.status.state, self.status.reason = state, reason
            edit.put("meta", b"status", self.status)

    def episodes(self, trajectories: Iterable[int]) -> Iterator[StartEpisode]:
        """Orders that take up the running ones among them, from as far as each is stored."""
        running, config = self.scheduler.running(), self._config
        harnesses = {each.name: each for each in (HarnessConfig(), *config.harnesses)}
        with self._store.view() as view:

            @cache
            def group_and_bundle(number: int) -> tuple[GroupRecord, Bundle]:
                group, bundles = view.group(number), self._store.run_dir.bundles
                return group, bundle_of(config.tasks[group.source], group.task, bundles)

            for each in filter(None, map(running.get, trajectories)):
                (group, bundle), pieces = group_and_bundle(each.group), view.pieces(each.id)
                yield StartEpisode(
                    trajectory=each.id,
                    attempt=each.attempt,
                    engine=each.engine,
                    rank=each.rank,
                    source=group.source,
                    task=group.task,
                    env_seed=group.env_seed,
                    sampling_seed=derive_seed(config.seed, each.id, each.attempt),
                    harness=harnesses[group.harness],
                    bundle=bundle.data,
                    is_bundle_kept=bundle.is_kept,
                    preface=config.preface(config.tasks[group.source]),
                    pieces=pieces,
                    env_snapshot=view.env_snapshot(each.id) if pieces else None,
                    workspace=view.workspace(each.id) if pieces else (),
                )

    def _reward(
        self, edit: Edit, trajectory: Trajectory, raw_reward: float, judgement: str | None = None
    ) -> float:
        budget = edit.group(trajectory.group).budget_tokens if self._budgets else None
        reward = with_penalty(raw_reward, trajectory.tokens, budget)
        record_reward(edit, trajectory.id, reward, raw_reward, judgement)
        return reward

    def _budget_tokens(self, source: SourceConfig, task: Task) -> int | None:
        """It is fixed as a group is admitted, so siblings are held to the same one."""
        if not (self._budgets and source.taus):
            return None
        stage = self.scheduler.version // (self._config.effort.stage_updates or 1)
        return self._budgets.tokens(source, task.row, stage)

    @contextmanager
    def _committing(self, snapshot: bool = False) -> Iterator[Edit]:
        if self._failure:
            raise self._failure
        try:
            with self._store.edit() as edit:
                yield edit
                self._store_status(edit)
                since = edit.count("journal") - self._snapshot_events
                if snapshot or since > max(SNAPSHOT_EVENTS, 2 * self.status.ledger.pending):
                    self._take_snapshot(edit)
        except BaseException as error:
            self._failure = error
            raise

    def _store_status(self, edit: Edit) -> None:
        status, scheduler = self.status, self.scheduler
        status.version, status.ledger = scheduler.version, copy(scheduler.ledger)
        status.carried, status.concurrency = scheduler.carried, scheduler.concurrency
        status.elapsed_s = time.monotonic() - self._started_at
        edit.put("meta", b"status", status)

    def _take_snapshot(self, edit: Edit) -> None:
        count = self._snapshot_events = edit.count("journal")
        edit.put("meta", b"snapshot", SchedulerSnapshot(count, self.scheduler.snapshot()))

    def _decide(self, edit: Edit, event: events.Event) -> list[Command]:
        if isinstance(event, events.AttemptFailed):
            self.status.last_failure = event.reason
        if isinstance(event, events.GroupJudged) and event.failure:
            self.status.last_failure = event.failure
        if isinstance(event, events.TrajectoryFinished) and self.scheduler.is_current(
            event.trajectory, event.attempt
        ):
            record_finish(edit, event)
            trajectory = self.scheduler.running()[event.trajectory]
            if not self.scheduler.is_judged(trajectory):
                event = replace(event, reward=self._reward(edit, trajectory, event.reward))
        commands = self.scheduler.handle(event)
        encode = msgspec.msgpack.encode
        edit.append("journal", JournalEntry(time.time(), Raw(encode(event)), Raw(encode(commands))))
        for command in commands:
            record_command(edit, command, self._config, self.status)
        return commands
