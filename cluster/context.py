"""What the parts of a running driver share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cluster.actors.engine import EngineActor
from cluster.actors.episodes import EpisodeActor
from cluster.actors.trainer import TrainerActor
from cluster.publishing import Published
from cluster.supervisor import Supervisor
from cluster.transfer import FileTransfer
from rollouts.analysis.progress import Progress
from rollouts.config.schema import Config
from rollouts.driver.coordinator import Coordinator
from rollouts.driver.metrics.boards import MetricsLoggers
from rollouts.driver.trainer_link import OwnTrainer
from rollouts.scheduler.commands import Command
from rollouts.store.run_dir import RunDir
from rollouts.trainer.cold_start.batches import SftData

Dispatch = Callable[[Iterable[Command]], None]


class ActorClasses(NamedTuple):
    """The classes that actors are made from. Benchmarks substitute stubs that do no work."""

    engine: type = EngineActor
    trainer: type = TrainerActor
    episodes: type = EpisodeActor


@dataclass(frozen=True)
class DriverContext:
    config: Config
    run_dir: RunDir
    model: Path
    """The model folder that actors start from: version 0 if the run has it, else the config's."""
    coordinator: Coordinator
    supervisor: Supervisor
    progress: Progress
    cast: ActorClasses
    sft_data: SftData
    teachers: Mapping[int, Path]
    """The model folders of the teachers that are not behind a server, by teacher number."""
    own_trainer: OwnTrainer | None
    needs: dict[str, int]
    code: Mapping[str, bytes]
    """The source of each file that computes rewards, by path."""
    boards: MetricsLoggers
    published: Published
    transfer: FileTransfer = field(default_factory=FileTransfer)
