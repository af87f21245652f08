"""Drives the real scheduler through random faults, then checks that all work ends without them."""

from collections.abc import Callable
from random import Random
from typing import ClassVar

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from rollouts.config.ranking import checked
from rollouts.scheduler.config import (
    CurriculumConfig,
    EvalConfig,
    ScheduleConfig,
    SchedulerSpec,
    SourceSpec,
)
from rollouts.scheduler.ranking import Ranking
from rollouts.testing.world import World

_SCHEDULES = st.builds(
    ScheduleConfig,
    policy=st.sampled_from(["rollover", "rollover", "rollover", "k3", "sync"]),
    groups_per_update=st.integers(1, 2),
    group_size=st.sampled_from([3, 2, 1]),
    release_age=st.sampled_from([1, 2, 3, 0]),
    overdue=st.sampled_from(["split", "split", "hold", "wait", "drop"]),
    max_staleness=st.sampled_from([None, 1, None, 2, None, 0]),
    placement=st.sampled_from(["colocated", "disaggregated"]),
    refill=st.sampled_from([False, False, True]),
    pause_fraction=st.sampled_from([0.5, 0.1, 1.0]),
)
_TRAINED = (SourceSpec(tasks=3), SourceSpec(weight=2.0))
_SPECS = st.builds(
    SchedulerSpec,
    schedule=_SCHEDULES,
    updates=st.sampled_from([10**6, 10**6, 5]),
    retries=st.integers(0, 1),
    sources=st.sampled_from(
        [
            _TRAINED[:1],
            _TRAINED,
            (SourceSpec(tasks=2, eval=True), *_TRAINED),
            (SourceSpec(distilled=True), *_TRAINED[:1]),
            (SourceSpec(judged=True), SourceSpec(tasks=2, eval=True, judged=True), _TRAINED[0]),
        ]
    ),
    curriculum=st.builds(CurriculumConfig, enabled=st.booleans()),
    eval=st.builds(EvalConfig, every=st.integers(2, 3), samples=st.integers(1, 2)),
)
_SEEDS = st.integers(0, 2**16)


def _rule(act: Callable[[World, Random], None]) -> Callable[..., None]:
    def step(self: "SchedulerMachine", seed: int) -> None:
        self._broken = True
        act(self.world, Random(seed))
        self._broken = False

    step.__name__ = act.__name__
    return rule(seed=_SEEDS)(step)


class SchedulerMachine(RuleBasedStateMachine):
    """A Hypothesis state machine. Subclass it to set `ranking`, as a `staticmethod`."""

    ranking: ClassVar[Ranking | None] = None
    carried_first: ClassVar[bool] = True
    """Whether carried work must rank ahead of fresh work."""
    _broken = True

    @initialize(spec=_SPECS, engines=st.integers(1, 3))
    def start(self, spec: SchedulerSpec, engines: int) -> None:
        ranking = type(self).ranking
        self.world = World(spec, engines, ranking and checked(ranking), self.carried_first)
        self._broken = False

    sample = _rule(World.sample)
    finish = _rule(World.finish)
    fail = _rule(World.fail)
    answer = _rule(World.answer)
    let_the_young_overtake = _rule(World.let_the_young_overtake)
    stall_the_trainer = _rule(World.stall_the_trainer)
    stall_the_judge = _rule(World.stall_the_judge)
    skip_a_step = _rule(World.skip_a_step)
    load_slowly = _rule(World.load_slowly)
    repeat_an_old_event = _rule(World.repeat_an_old_event)
    report_load = _rule(World.report_load)
    lose_an_engine = _rule(World.lose_an_engine)
    add_an_engine = _rule(World.add_an_engine)
    restart = _rule(World.restart)
    crash = _rule(World.crash)

    def teardown(self) -> None:
        if not self._broken:
            self.world.drain()


def check_ranking(
    ranking: Ranking, *, examples: int = 100, seed: int = 0, carried_first: bool = True
) -> None:
    """Raises if `ranking` breaks an invariant of the scheduler, and shows the shortest such run."""
    members = {"ranking": staticmethod(ranking), "carried_first": carried_first}
    machine = type("SchedulerMachine", (SchedulerMachine,), members)
    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=30,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(hypothesis.seed(seed)(machine), settings=settings)
