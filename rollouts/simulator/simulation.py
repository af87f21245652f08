"""One simulated run: it carries out the scheduler's commands, and tells it what happened.

A trajectory is kept in memory only from its start until it has its outcome.
"""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rollouts.base.errors import RunError
from rollouts.config.schema import CHECKPOINT_SHARE
from rollouts.scheduler import commands, events
from rollouts.scheduler.core import Scheduler
from rollouts.scheduler.ledger import Outcome
from rollouts.scheduler.policies import Policy
from rollouts.scheduler.ranking import Ranking
from rollouts.simulator.clock import Clock
from rollouts.simulator.costs import training_work
from rollouts.simulator.engine import EngineContext, Sequence, SimulatedEngine
from rollouts.simulator.memory import external_pool
from rollouts.simulator.saved import SimulationWriter
from rollouts.simulator.scenario import Scenario
from rollouts.simulator.score import ResultCounter, SimulationResult
from rollouts.simulator.tracer import Tracer
from rollouts.simulator.workload import WorkloadEpisode
from rollouts.store.pace import Activity


@dataclass(frozen=True, kw_only=True)
class SimulatedPolicy:
    """A scheduling policy to simulate. Fields that are None default to the scenario's settings."""

    name: str
    policy: Policy | None = None
    ranking: Ranking | None = None
    kv_lifetime: int | None = None
    sync_every: int = 1
    """Engines load only the versions that are multiples of this."""


class Simulation:
    def __init__(
        self, scenario: Scenario, policy: SimulatedPolicy, writer: SimulationWriter | None = None
    ) -> None:
        self._scenario, self._policy, self._costs = scenario, policy, scenario.costs
        self._scheduler = Scheduler(scenario.spec, policy.ranking, policy.policy)
        self._clock = Clock()
        pool = external_pool(scenario.costs)
        self._tracer = Tracer(writer, self._scheduler, self._clock, pool) if writer else None
        self._handle = (self._tracer or self._scheduler).handle
        self._note = self._tracer.note if self._tracer else lambda sequence, doing: None
        context = EngineContext(
            clock=self._clock,
            costs=scenario.costs,
            pool=pool,
            max_batch=scenario.max_batch,
            kv_lifetime=policy.kv_lifetime or scenario.kv_lifetime,
            sampled=self._sampled,
            turn_started=lambda sequence: self._note(sequence, Activity.SAMPLING),
            turn_ended=self._turn_ended,
            report=self._submit,
        )
        self._engines = [SimulatedEngine(number, context) for number in range(scenario.engines)]
        self._rewards = random.Random(scenario.seed)
        self._drawn: dict[int, tuple[int, int, list[WorkloadEpisode]]] = {}
        self._sequences: dict[int, Sequence] = {}
        self._running = 0
        self._events: deque[events.Event] = deque()
        self._pausing_s = 0.0
        self._checkpoints_s = self._costs.checkpoint_s / 3  # version 0 has no optimizer
        self._counts = ResultCounter(scenario.spec.schedule.overdue_age)
        self._end: commands.EndRun | None = None
        self._on_update: Callable[[], None] = lambda: None
        self._handlers: dict[type, Callable[[Any], None]] = {
            commands.DrawTask: self._draw,
            commands.StartTrajectory: self._start,
            commands.RankTrajectory: self._rank,
            commands.MoveTrajectory: self._move,
            commands.CancelTrajectory: self._cancel,
            commands.ReleaseTrajectory: self._release,
            commands.SettleTrajectory: self._settle,
            commands.PauseEngines: self._pause,
            commands.StartUpdate: self._update,
            commands.LoadWeights: self._load,
            commands.RecordLimit: lambda command: None,
            commands.EndRun: self._stop,
        }

    def run(self, on_update: Callable[[], None] = lambda: None) -> SimulationResult:
        self._on_update = on_update
        for engine in self._engines:
            self._submit(events.EngineJoined(engine.number))
        self._submit(events.RunStarted())
        self._clock.run()
        if not (self._end and self._end.complete):
            reason = self._end.reason if self._end else "it waits, and nothing is on its way"
            raise RunError(f"the simulation of {self._policy.name} stopped early: {reason}.")
        if self._tracer:
            self._tracer.end(self._sequences.values())
        return self._result()

    def _submit(self, event: events.Event) -> None:
        self._events.append(event)
        while self._events:
            for command in self._handle(self._events.popleft()):
                self._handlers[type(command)](command)

    # Episodes

    def _draw(self, command: commands.DrawTask) -> None:
        scenario = self._scenario
        size = scenario.spec.schedule.group_size
        episodes = scenario.workloads[command.source].draw(command.index, size, scenario.seed)
        shared = min(episode.prompt_tokens for episode in episodes)
        self._drawn[command.group] = (command.source, shared, episodes[::-1])
        self._events.append(events.TaskDrawn(command.group, command.index, str(episodes[0].group)))

    def _start(self, command: commands.StartTrajectory) -> None:
        source, shared, episodes = self._drawn[command.group]
        episode = episodes.pop()
        if not episodes:
            del self._drawn[command.group]
        sequence = self._sequences[command.trajectory] = Sequence(
            id=command.trajectory,
            group=command.group,
            source=source,
            episode=episode,
            engine=self._engines[command.engine],
            rank=command.rank,
            context=episode.prompt_tokens,
            shared=shared,
        )
        self._running += 1
        self._note(sequence, Activity.RESET)
        self._clock.after(episode.setup_seconds, self._next_turn, sequence)

    def _next_turn(self, sequence: Sequence) -> None:
        turns = sequence.episode.turns
        if sequence.id not in self._sequences:  # cancelled during its tool call
            return
        if sequence.turn == len(turns):
            sequence.engine.forget(sequence)
            self._running -= 1
            self._note(sequence, None)
            self._submit(events.TrajectoryFinished(sequence.id, 1, self._rewards.random(), "ended"))
            return
        if sequence.turn:
            sequence.context += turns[sequence.turn - 1].observation_tokens
        sequence.left = turns[sequence.turn].output_tokens
        self._note(sequence, Activity.QUEUED)
        sequence.engine.submit(sequence)

    def _sampled(self, sequence: Sequence, version: int, tokens: int) -> None:
        sequence.by_version[version] = sequence.by_version.get(version, 0) + tokens
        # This event never leads to a command, so it is safe in the middle of an engine's step.
        self._scheduler.handle(
            events.TokensSampled(sequence.id, 1, version, sequence.sampled, sequence.context)
        )

    def _turn_ended(self, sequence: Sequence) -> None:
        wait_s = sequence.episode.turns[sequence.turn].tool_seconds
        sequence.turn += 1
        self._note(sequence, Activity.TOOL_CALL)
        self._clock.after(wait_s, self._next_turn, sequence)

    def _rank(self, command: commands.RankTrajectory) -> None:
        sequence = self._sequences[command.trajectory]
        sequence.engine.rerank(sequence, command.rank)

    def _move(self, command: commands.MoveTrajectory) -> None:
        sequence = self._sequences[command.trajectory]
        sequence.engine.hand_over(sequence, self._engines[command.engine])
        self._counts.moves += 1

    def _cancel(self, command: commands.CancelTrajectory) -> None:
        sequence = self._sequences[command.trajectory]
        sequence.engine.forget(sequence)
        self._running -= 1
        self._note(sequence, None)

    def _release(self, command: commands.ReleaseTrajectory) -> None:
        self._counts.count_release(self._sequences[command.trajectory], released=True)

    def _settle(self, command: commands.SettleTrajectory) -> None:
        sequence = self._sequences.pop(command.trajectory)
        if sequence.released and command.outcome is Outcome.DROPPED:
            self._counts.count_release(sequence, released=False)
        if self._tracer:
            self._tracer.settled(sequence, command.outcome, command.trained_at)

    # Updates

    def _pause(self, command: commands.PauseEngines) -> None:
        frees = command.free_memory and self._scenario.engines_leave
        self._pausing_s = max(engine.pause(frees) for engine in self._engines)

    def _update(self, command: commands.StartUpdate) -> None:
        members = [self._sequences[member.trajectory] for member in command.members]
        self._counts.count_update(command, members, self._running)
        tokens, pairs = training_work([(each.group, each.episode) for each in members])
        costs = self._costs
        seconds = costs.train_s + tokens * costs.train_token_s + pairs * costs.train_pair_s
        seconds += self._pausing_s
        seconds += costs.batch_token_s * sum(each.context for each in members)
        if self._checkpoints_s + costs.checkpoint_s <= CHECKPOINT_SHARE * self._clock.now:
            self._checkpoints_s += costs.checkpoint_s  # it is written behind the run
            seconds += costs.snapshot_s
        if (command.version + 1) % self._policy.sync_every == 0:
            seconds += costs.publish_s + costs.stage_s  # before any engine pauses for the version
        self._clock.after(seconds, self._submit, events.UpdateFinished(command.version + 1))
        self._on_update()

    def _load(self, command: commands.LoadWeights) -> None:
        engine = self._engines[command.engine]
        engine.pause(free_memory=False)
        loads = command.version and command.version % self._policy.sync_every == 0
        self._clock.after(self._costs.load_s if loads else 0.0, self._loaded, command)

    def _loaded(self, command: commands.LoadWeights) -> None:
        version = command.version - command.version % self._policy.sync_every
        self._engines[command.engine].resume(version)
        self._submit(events.WeightsLoaded(command.engine, command.version))

    def _stop(self, command: commands.EndRun) -> None:
        self._end = command
        self._clock.stop()

    def _result(self) -> SimulationResult:
        counts, ledger, seconds = self._counts, self._scheduler.ledger, self._clock.now
        sources = self._scenario.spec.sources
        mean_tokens = fmean(
            [workload.mean_tokens for workload in self._scenario.workloads],
            [source.weight for source in sources],
        )
        return SimulationResult(
            policy=self._policy.name,
            goodput=counts.timely_tokens / seconds,
            trained_tokens_per_s=counts.trained_tokens / seconds,
            mean_batch=counts.trained / counts.updates,
            updates=counts.updates,
            dropped_share=ledger.dropped / ledger.admitted,
            max_trained_age=counts.max_age,
            length_bias=counts.released_tokens / counts.released / mean_tokens,
            release_age=counts.release_age,
            elapsed_s=seconds,
            mean_running=counts.running / counts.updates,
            preemptions=sum(engine.preemptions for engine in self._engines),
            moves=counts.moves,
            source_shares=tuple(counts.by_source[n] / counts.trained for n in range(len(sources))),
            ledger=ledger,
        )
