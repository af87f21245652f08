"""Following a journal, with no decision made, gives the state that deciding gave."""

from random import Random
from typing import get_args

import msgspec
import pytest

from rollouts.envs.assignments.assistant.events import _Due
from rollouts.scheduler import commands, events
from rollouts.scheduler.config import EvalConfig, ScheduleConfig, SchedulerSpec, SourceSpec
from rollouts.scheduler.core import Scheduler
from rollouts.testing.world import World
from rollouts.types.pieces import Piece

SOURCES = (
    SourceSpec(),
    SourceSpec(judged=True),
    SourceSpec(distilled=True),
    SourceSpec(eval=True, tasks=2),
)
ACTS = [
    *(World.sample, World.finish, World.fail, World.answer, World.let_the_young_overtake) * 3,
    *(World.stall_the_judge, World.skip_a_step, World.lose_an_engine, World.add_an_engine),
    *(World.repeat_an_old_event, World.crash),
]


class JournalledWorld(World):
    def __init__(self, spec):
        self.snapshot, self.journal = Scheduler(spec).snapshot(), []
        super().__init__(spec, 2, None, False)

    def _handle(self, event):
        self.journal.append((event, decided := super()._handle(event)))
        if isinstance(event, events.RunResumed):  # as the coordinator does
            self.snapshot, self.journal = self._core.snapshot(), []
        return decided


def essentials(scheduler):
    """Its state, less what no command records."""
    state, _ = msgspec.msgpack.decode(scheduler.snapshot())
    work, intake = state["work"], state["intake"]
    groups = [*work["groups"].values(), *work["judging"].values()]
    waiting = [*work["running"].values(), *(member for each in groups for member in each["held"])]
    ready = sorted(work["ready"], key=lambda each: each[:2])
    batch = state["batch"]["trajectories"] if state["batch"] else []
    for each in (*waiting, *(each[-1] for each in ready), *batch):
        del each["engine"], each["rank"]
    for each in groups:
        each["frozen"] = each["frozen"] or None
        del each["oldest_version"]
    for each in intake["sources"].values():
        del each["lead"]
    counts = [work[name] for name in ("ledger", "active", "ended", "unreleased", "started_groups")]
    return groups, waiting, ready, batch, intake, counts, state["version"], state["evaluated"]


@pytest.mark.parametrize("seed", range(30))
def test_a_followed_journal_gives_the_same_work_and_the_run_goes_on_to_settle_it(seed):
    rng = Random(seed)
    schedule = ScheduleConfig(
        policy=rng.choice(["rollover", "rollover", "k3", "sync"]),
        overdue=rng.choice(["split", "split", "hold", "drop"]),
        placement=rng.choice(["colocated", "disaggregated"]),
        groups_per_update=2,
        group_size=3,
        release_age=1,
    )
    spec = SchedulerSpec(schedule=schedule, updates=999, sources=SOURCES, eval=EvalConfig(every=3))
    world = JournalledWorld(spec)
    for _ in range(40):
        rng.choice(ACTS)(world, rng)
        followed = Scheduler(spec, snapshot=world.snapshot)
        followed.follow(world.journal)
        assert essentials(followed) == essentials(world._core)
    world._core, world._restored = followed, Scheduler(spec, snapshot=followed.snapshot())
    for each in world.audit.running:  # a split that released nobody is not in the journal
        each.group.frozen = followed.group_of(followed.running()[each.id]).frozen
    world.crash(rng)
    world.drain()


def test_the_tags_of_stored_records_stay_whatever_their_classes_are_called():
    kinds = [*get_args(events.Event), *get_args(commands.Command), *get_args(Piece)]
    tags = {each.__struct_config__.tag for each in (*kinds, *_Due.__subclasses__())}
    assert tags >= {
        *("RunStarted", "RunResumed", "TaskDrawn", "GroupJudged", "UpdateFinished", "EngineJoined"),
        *("EngineLost", "WeightsLoaded", "EngineReported", "TokensSampled", "TrajectoryFinished"),
        *("AttemptFailed", "DrawTask", "StartTrajectory", "RankTrajectory", "MoveTrajectory"),
        *("CancelTrajectory", "JudgeGroup", "ReleaseTrajectory", "SettleTrajectory", "EndRun"),
        *("PauseEngines", "StartUpdate", "LoadWeights", "RecordLimit", "RecordEvaluation"),
        *("Prompted", "Sampled", "Stepped", "SummaryAsked", "Rewritten", "Filed", "Booked"),
        *("Cancelled", "Responded", "Noted", "Answered", "Forwarded", "TaskMissed"),
    }
