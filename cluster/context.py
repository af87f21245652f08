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
    """The classes of the actors. A benchmark puts ones that cost nothing in their place."""

    engine: type = EngineActor
    trainer: type = TrainerActor
    episodes: type = EpisodeActor


@dataclass(frozen=True)
class DriverContext:
    config: Config
    run_dir: RunDir
    model: Path
    """What actors start from: version 0 if the run has it, and else the config's model."""
    coordinator: Coordinator
    supervisor: Supervisor
    progress: Progress
    cast: ActorClasses
    material: SftData
    teachers: Mapping[int, Path]
    """The folders of those that are not behind a server."""
    own_trainer: OwnTrainer | None
    needs: dict[str, int]
    code: Mapping[str, bytes]
    """The texts of the files that give rewards, by path."""
    boards: MetricsLoggers
    published: Published
    transfer: FileTransfer = field(default_factory=FileTransfer)
