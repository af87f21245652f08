"""A coordinator and a store, to be fed by hand."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from rollouts.agent.reports import PieceAdded
from rollouts.config.schema import Config
from rollouts.config.sources.files import EnvSource
from rollouts.driver.coordinator import Coordinator
from rollouts.scheduler import commands, events
from rollouts.scheduler.config import ScheduleConfig
from rollouts.store.batch import examples_of, read_segments
from rollouts.store.database import open_database
from rollouts.store.run_dir import RunDir
from rollouts.store.writer import create_store, write_run
from rollouts.types.examples import StepMetrics
from rollouts.types.pieces import Prompted, Sampled, Stepped
from rollouts.types.tasks import Task

CONFIG = Config(
    schedule=ScheduleConfig(groups_per_update=1, group_size=2, max_staleness=1),
    tasks=(EnvSource(file="tasks.jsonl", name="source", env="env.py:Env"),),
)
METRICS = StepMetrics(loss=0, grad_norm=0, loss_tokens=0, gated_tokens=0, mean_abs_log_ratio=0)


class Feeder:
    def __init__(self, store):
        self.coordinator, self.pieces, self.examples = Coordinator(CONFIG, store), {}, []
        self.obey(self.coordinator.start([events.EngineJoined(0)]))

    def obey(self, decided):
        for command in decided:
            if isinstance(command, commands.DrawTask):
                self.obey(self.coordinator.tasks_drawn([(command, Task("task", '{"a": 1}'))]))
            elif isinstance(command, commands.LoadWeights):
                self.tell(events.WeightsLoaded(command.engine, command.version))
                with ThreadPoolExecutor(1) as apart:  # a browser's loop may run in this thread
                    apart.submit(asyncio.run, self.coordinator.archive()).result()
            elif isinstance(command, commands.StartUpdate):
                with self.coordinator.view() as view:
                    by_member = (
                        examples_of(read_segments(view, each.trajectory), place, command)
                        for place, each in enumerate(command.members)
                    )
                    self.examples = [example for own in by_member for example in own.values()]
                self.obey(self.coordinator.update_finished(command, METRICS, 0.0, 1)[1])

    def tell(self, *reports):
        self.obey(self.coordinator.submit(reports))

    def add(self, trajectory, piece, attempt=1):
        index = self.pieces[trajectory, attempt] = self.pieces.get((trajectory, attempt), -1) + 1
        self.tell(PieceAdded(trajectory, attempt, index, piece))

    def sample(self, trajectory, attempt=1):
        if (trajectory, attempt) not in self.pieces:
            self.add(trajectory, Prompted("hi", (5, 6)), attempt)
        version = self.coordinator.status.version
        self.add(trajectory, Sampled((10 + version,), (-0.5,), version), attempt)
        self.tell(
            events.TokensSampled(trajectory, attempt, version, self.pieces[trajectory, attempt])
        )

    def finish(self, trajectory, reward):
        self.sample(trajectory)
        self.add(trajectory, Stepped("act", "bye", reward, ()))
        self.tell(events.TrajectoryFinished(trajectory, 1, reward, "terminated"))


def new_store(path, config=CONFIG):
    create_store(RunDir(path), config, path, {})
    return write_run(RunDir(path))


@contextmanager
def tampering(run_dir):
    with open_database(run_dir.journal, writable=True) as database, database.edit() as edit:
        yield edit
