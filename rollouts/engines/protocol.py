"""What an episode asks of an engine: token ids in, token ids out.

A pause or an update is invisible to the caller, except as a wait and a new version on the tokens.
"""

from collections.abc import AsyncIterator
from typing import Protocol

from msgspec import Struct

from rollouts.engines.step_times import StepTimes
from rollouts.kv.counters import KvCounters
from rollouts.scheduler.commands import Rank
from rollouts.scheduler.events import EngineReported


class Request(Struct, frozen=True, kw_only=True):
    """One turn."""

    stream: str
    """Names the attempt. It is the same for all its turns, of which one is sampled at a time."""
    trajectory: int
    token_ids: tuple[int, ...]
    max_tokens: int
    temperature: float
    stop_ids: frozenset[int]
    seed: int
    rank: Rank = ()
    kv_version: int | None = None
    """From the stream's last reply: what finds its KV again. None never gets old KV."""


class Reply(Struct, frozen=True, kw_only=True):
    """The next tokens of a turn, all from one version. Only a hand-over's may be none."""

    stream: str
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    version: int
    kv_version: int
    finished: bool
    handed_over: bool = False
    """This engine will sample no more of the turn, though it is not finished."""


class Rerank(Struct, frozen=True):
    stream: str
    rank: Rank


class Forget(Struct, frozen=True):
    """The attempt is over: stop sampling it, and stop retaining its KV."""

    stream: str


class HandOver(Struct, frozen=True):
    """The attempt goes on at another engine: stop sampling it, and leave its KV in the pool."""

    stream: str


Notice = Rerank | Forget | HandOver
Message = Request | Notice


class Measurement(Struct, frozen=True):
    """What an engine says of itself. All three count from its start."""

    report: EngineReported
    counters: KvCounters
    step_times: StepTimes


class Engine(Protocol):
    def generate(self, request: Request) -> AsyncIterator[Reply]: ...

    def tell(self, message: Notice) -> None: ...
