"""Joins the scheduler to the store. A command leaves only after its cause is committed."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from math import isfinite

import msgspec
from msgspec import Raw
from msgspec.structs import astuple, replace

from rollouts.agent.orders import StartEpisode
from rollouts.agent.reports import PieceAdded, Report
from rollouts.base.seeds import derive_seed
from rollouts.config.advantage import load_estimator
from rollouts.config.effort import Budgets, overlong_penalty, with_penalty
from rollouts.config.schema import Config
from rollouts.config.sources.common import SourceConfig
from rollouts.driver.breakdowns import count_groups, count_in, data_source_of
from rollouts.driver.episode_orders import start_orders
from rollouts.driver.learning_counts import count_parts, count_reward
from rollouts.driver.pace_tracker import PaceTracker
from rollouts.driver.recorder import (
    record_command,
    record_finish,
    record_piece,
    record_reward,
    record_teacher_logprobs,
)
from rollouts.driver.reward_changes import RewardChanges
from rollouts.inference.protocol import Measurement
from rollouts.scheduler import events
from rollouts.scheduler.commands import Command, DrawTask, StartUpdate
from rollouts.scheduler.config import SchedulerSpec
from rollouts.scheduler.ranking import Ranking
from rollouts.scheduler.work import LiveTrajectory
from rollouts.store.breakdown import Breakdown
from rollouts.store.records import (
    FORMAT,
    GroupRecord,
    JournalEntry,
    Reward,
    RunState,
    SchedulerSnapshot,
    Timings,
    UpdateRecord,
)
from rollouts.store.recovery import restore_scheduler
from rollouts.store.rows import thinking_tokens
from rollouts.store.tables import Edit, key
from rollouts.store.timeline import doing_after
from rollouts.store.writer import StoreWriter
from rollouts.types.examples import StepMetrics
from rollouts.types.kv_counters import KvCounters
from rollouts.types.tasks import Task

SNAPSHOT_EVENTS = 10_000
"""The fewest events between periodic snapshots. More pending work spaces them further apart."""


class Coordinator:
    def __init__(self, config: Config, store: StoreWriter, ranking: Ranking | None = None) -> None:
        self._config = config
        self._store = store
        self.view, self.archive = store.view, store.archive
        with store.view() as view:
            self.status = view.status()
            self.timings = view.meta("timings", Timings)
            self.checkpoint_version = view.checkpoint_version()
            self.scheduler = restore_scheduler(
                view, ranking, load_estimator(config.train.advantage)
            )
            self.spec = view.meta("scheduler_spec", SchedulerSpec)
            self._snapshot_events = view.meta("snapshot", SchedulerSnapshot).events
            self._rewards = view.rewards()
            self._budgets = view.meta("budgets", Budgets) if config.effort.budgets else None
        # The id depends on the path, so that a copy of the run spares the original's sandboxes.
        self.run_id = f"{derive_seed(self.status.id, str(store.run_dir.path.resolve())):x}"
        self._opened_at = time.monotonic()
        self._started_at = self._opened_at - self.status.elapsed_s  # time while stopped is left out
        self._kv = {-1: self.status.kv}  # by engine, with those of earlier drivers as one
        self.last_update: UpdateRecord | None = None
        self._tracker: PaceTracker | None = None  # None until sampling begins
        self._failure: BaseException | None = None  # a failed commit: memory is ahead of the store

    @property
    def has_started(self) -> bool:
        return self._tracker is not None

    @property
    def has_checkpoint(self) -> bool:
        return self.checkpoint_version >= 0

    def resume(self, config: Config, changes: RewardChanges | None = None) -> list[Command]:
        """Stores `config` and resumes. The commands repeat the requests that were in flight."""
        sources = enumerate(self.spec.sources)
        counts = {n: each.tasks // config.plays(n) for n, each in sources if each.tasks}
        with self._committing(snapshot=True) as edit:
            status = self.status
            status.state, status.reason, status.updates = RunState.RUNNING, None, config.updates
            status.resumes += 1
            status.setting_up = "resuming"
            edit.put("meta", b"config", config)
            edit.put("meta", b"format", FORMAT)
            self._rewards, changed, regraded, _ = changes or RewardChanges(self._rewards)
            edit.put("meta", b"rewards", self._rewards)
            rewards = {
                member.id: self._record_reward(edit, member, group.source, regraded[member.id])
                for group in self.scheduler.groups()
                for member in group.held
                if member.id in regraded
            }
            spec = config.scheduler_spec(counts, self._rewards.by_group)
            resumed = events.RunResumed(status.resumes, spec, changed, rewards)
            return self._decide(edit, resumed)

    def put_back(self, config: Config) -> None:
        """Undoes a resume whose settings were refused. The next resume tells the scheduler."""
        with self._committing() as edit:
            edit.put("meta", b"config", config)
            self.status.updates = config.updates

    def start(self, engines: Iterable[events.EngineJoined]) -> list[Command]:
        self._tracker = PaceTracker(self.scheduler, self._now_s(), self.timings.periods)
        self.timings.periods, self.status.setting_up = self._tracker.periods, None
        self.timings.setups.append((self._opened_at - self._started_at, self._now_s()))
        self.status.setup_s += time.monotonic() - self._opened_at
        return self.submit([*engines, events.RunStarted()])

    def submit(self, reports: Sequence[Report | events.Event]) -> list[Command]:
        commands: list[Command] = []
        with self._committing() as edit:
            for report in reports:
                if not isinstance(report, PieceAdded):
                    commands += self._decide(edit, report)
                elif self.scheduler.is_current(report.trajectory, report.attempt):
                    record_piece(edit, report, self.status)
                    if self._tracker:
                        self._tracker.note(report.trajectory, doing_after(report.piece))
        return commands

    def tasks_drawn(self, drawn: Iterable[tuple[DrawTask, Task]]) -> list[Command]:
        commands: list[Command] = []
        with self._committing() as edit:
            for draw, task in drawn:
                source = self._config.tasks[draw.source]
                # All evaluations and harnesses get the same seeds, so that they can be compared.
                plays = self._config.plays(draw.source)
                same = ("eval", draw.source, draw.index // plays)
                episode = same if source.eval or plays > 1 else ("env", draw.group)
                group = GroupRecord(
                    source=draw.source,
                    source_name=source.name,
                    task=task,
                    env_seed=derive_seed(self._config.seed, *episode, bits=31),
                    harness=self._config.harness_for(draw.source, draw.index).name,
                    is_eval=source.eval,
                    data_source=data_source_of(task),
                    budget_tokens=self._budget_tokens(source, task),
                )
                edit.put("groups", key(draw.group), group)
                event = events.TaskDrawn(draw.group, draw.index, task.topic or task.id)
                commands += self._decide(edit, event)
        return commands

    def group_judged(
        self, number: int, given: Sequence[Reward | None], failure: str = ""
    ) -> list[Command]:
        """Commits a judged group's rewards. `failure` says why any of them is None."""
        with self._committing() as edit:
            group = self.scheduler.judging()[number]
            rewards = tuple(
                self._reward(edit, member, group.source, reward) if reward else None
                for member, reward in zip(group.held, given, strict=True)
            )
            return self._decide(
                edit, events.GroupJudged(number, rewards, failure * (None in given))
            )

    def checkpoint_saved(self, version: int) -> None:
        with self._committing() as edit:
            self._record_checkpoint(edit, version)

    def update_finished(
        self,
        command: StartUpdate,
        metrics: StepMetrics,
        train_s: float,
        threads: int,
        teacher_logprobs: Mapping[int, bytes] | None = None,
        micro_batch_tokens: int | None = None,
        is_saved: bool = False,
    ) -> tuple[UpdateRecord, list[Command]]:
        """Commits an update with its trajectories, and with its checkpoint if `is_saved`."""
        counts, rewards = self.status.signs, [member.reward for member in command.members]
        mean = (counts.unplotted_reward + sum(rewards)) / (counts.unplotted_count + len(rewards))
        # Settling this batch's members adds their rewards back, which brings both to zero.
        counts.unplotted_reward, counts.unplotted_count = -sum(rewards), -len(rewards)
        update = self.last_update = UpdateRecord(
            version=command.version + 1,
            trajectories=tuple(member.trajectory for member in command.members),
            mean_reward=mean,
            sampled_tokens=command.sampled_tokens,
            timely_tokens=command.timely_tokens,
            elapsed_s=self._now_s(),
            train_s=train_s,
            metrics=metrics,
            train=replace(
                self._config.train, threads=threads, micro_batch_tokens=micro_batch_tokens
            ),
            max_context=self.status.max_context,
            planned_updates=self._config.updates,
            by_source=counts.since_update,
        )
        counts.since_update = {}
        with self._committing(snapshot=True) as edit:
            status = self.status
            status.timely_tokens += update.timely_tokens
            status.goodput = status.timely_tokens / (update.elapsed_s - status.setup_s)
            edit.put("updates", key(update.version), update)
            if is_saved:
                self._record_checkpoint(edit, update.version)
            if teacher_logprobs and not metrics.skipped:
                record_teacher_logprobs(edit, teacher_logprobs)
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
            return [command for each in measured for command in self._decide(edit, each.report)]

    def record_status(self, activity: str, kv_shares: Mapping[str, float]) -> None:
        """Stores the run's status for readers. `kv_shares` is the use of the KV pool's tiers."""
        with self._committing() as edit:
            if self._tracker:
                self._tracker.see_kv(kv_shares)
                self._store_pace(edit, self._tracker)
                self._tracker.end_period()
            else:
                self.status.setting_up = activity

    def end(self, state: RunState, reason: str) -> None:
        with self._store.edit() as edit:
            if self._failure:
                self.status = edit.status()
            else:
                self._take_snapshot(edit)
                if self._tracker:
                    self._store_pace(edit, self._tracker)
            self.status.setting_up = None
            self.status.state, self.status.reason = state, reason
            edit.put("meta", b"status", self.status)

    def episodes(self, trajectories: Iterable[int]) -> Iterator[StartEpisode]:
        """Yields a `StartEpisode` for each of these trajectories that is still running."""
        running = filter(None, map(self.scheduler.running().get, trajectories))
        with self._store.view() as view:
            yield from start_orders(
                view,
                self._config,
                self._store.run_dir.bundles,
                ((each, self.scheduler.group_of(each)) for each in running),
            )

    def _record_checkpoint(self, edit: Edit, version: int) -> None:
        run_dir = self._store.run_dir
        first = [
            e for e in edit.checkpoint() if run_dir.checkpoint(0) in (run_dir.path / e.path).parents
        ]
        edit.put("meta", b"checkpoint", first + run_dir.describe_version(version))
        self.checkpoint_version = version

    def _reward(self, edit: Edit, trajectory: LiveTrajectory, number: int, given: Reward) -> float:
        """Stores and counts a reward of source `number`. Returns it after any effort penalty."""
        reward, source = (
            self._record_reward(edit, trajectory, number, given),
            self._config.tasks[number],
        )
        count_reward(self.status, source.name, reward, source.eval)
        group = edit.group(trajectory.group)
        if isfinite(reward):
            count_in(self.status, group, Breakdown(rewarded=1, reward=reward))
        if given.function_parts:
            count_parts(self.status, group, given.function_parts)
        return reward

    def _record_reward(
        self, edit: Edit, trajectory: LiveTrajectory, source: int, given: Reward
    ) -> float:
        budget = edit.group(trajectory.group).budget_tokens if self._budgets else None
        counted = trajectory.tokens
        if budget is not None and self._config.tasks[source].budget_counts == "thinking":
            counted = thinking_tokens(edit.pieces(trajectory.id))
        reward = with_penalty(given.value, counted, budget)
        if not self._config.tasks[source].eval:
            reward -= overlong_penalty(self._config, trajectory.tokens)
        code = self._rewards.code[source].id if self._rewards.code else None
        record_reward(edit, trajectory.id, reward, given, code)
        return reward

    def _budget_tokens(self, source: SourceConfig, task: Task) -> int | None:
        """Returns a group's token budget. It is fixed at admission, so siblings share it."""
        if not (self._budgets and source.taus):
            return None
        stage = self.scheduler.version // (self._config.effort.stage_updates or 1)
        return self._budgets.tokens(source, task.row, stage)

    @contextmanager
    def _committing(self, snapshot: bool = False) -> Iterator[Edit]:
        if self._failure:
            raise self._failure
        self.status.elapsed_s = self._now_s()
        if self._tracker:
            self._tracker.advance(self.status.elapsed_s)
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
        edit.put("meta", b"status", status)

    def _store_pace(self, edit: Edit, tracker: PaceTracker) -> None:
        self.status.pace = tracker.pace()
        edit.put("meta", b"timings", self.timings)

    def _now_s(self) -> float:
        return time.monotonic() - self._started_at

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
            trajectory = self.scheduler.running()[event.trajectory]
            record_finish(edit, event, trajectory, self.status)
            if not (group := self.scheduler.group_of(trajectory)).is_judged:
                reward = self._reward(edit, trajectory, group.source, Reward(event.reward))
                event = replace(event, reward=reward)
        commands = self.scheduler.handle(event)
        if self._tracker:
            self._tracker.follow(event, commands)
        encode = msgspec.msgpack.encode
        edit.append("journal", JournalEntry(time.time(), Raw(encode(event)), Raw(encode(commands))))
        for command in commands:
            record_command(edit, command, self._config, self.status)
        count_groups(edit, commands, self.status)
        return commands
