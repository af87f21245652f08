"""What an episode is started with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollouts.agent.protocol import EpisodeSpec
from rollouts.agent.reports import Reporter
from rollouts.config.schema import SamplingConfig
from rollouts.inference.protocol import Sampler
from rollouts.models.chat import ChatFormat
from rollouts.scheduler.commands import Rank
from rollouts.types.pieces import Piece


class StartEpisode(EpisodeSpec, frozen=True, kw_only=True):
    engine: int
    rank: Rank
    env_seed: int
    sampling_seed: int
    temperature: float | None = None
    top_p: float | None = None
    """This and `temperature` take the place of the config's, for an evaluation."""
    is_last_attempt: bool = False
    is_bundle_kept: bool = False
    preface: str = ""
    """What the model reads before the first observation."""
    pieces: Sequence[Piece] = ()
    """The stored pieces to resume from, if another process began this trajectory."""
    env_snapshot: bytes | None = None


@dataclass(frozen=True)
class WorkerContext:
    """What the episodes of one worker share."""

    engines: Mapping[int, Sampler]
    chat: ChatFormat
    reporter: Reporter
    sampling: SamplingConfig
    max_context: int
    worker: int = 0
    """Part of each stream's name, as an engine may still hold the stream of a dead worker."""
