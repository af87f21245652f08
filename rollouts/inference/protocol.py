"""What every engine does: token ids in, token ids out.

A pause or an update is invisible to the caller, except as a wait and a new version on the tokens.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec import Struct

from rollouts.base.errors import InputError
from rollouts.inference.kv.keys import BLOCK_TOKENS
from rollouts.scheduler.commands import Rank
from rollouts.scheduler.events import EngineReported
from rollouts.types.kv_counters import KvCounters
from rollouts.types.memory_plan import MemoryPlan
from rollouts.types.step_times import StepTimes

FLUSH_INTERVAL_S = 0.5
"""How often the tokens of unfinished turns are sent on, to be stored."""
NOT_FINITE = "the model's logits are not finite. Check its weights and the learning rate."


class Request(Struct, frozen=True, kw_only=True):
    """A request to sample one turn."""

    stream: str
    """Names one branch of an attempt, whose turns are sampled one at a time."""
    trajectory: int
    token_ids: Sequence[int]
    max_tokens: int
    temperature: float
    top_p: float | None = None
    """In place of the config's, for an evaluation."""
    stop_ids: frozenset[int]
    seed: int
    rank: Rank = ()
    kv_version: int | None = None
    """From the stream's last reply, to find its cached KV. With None, old KV is never reused."""


class Reply(Struct, frozen=True, kw_only=True):
    """The next tokens of a turn, all from one version. Empty for a hand-over or late routing."""

    stream: str
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    version: int
    kv_version: int
    finished: bool
    handed_over: bool = False
    """This engine will sample no more of the turn, though it is not finished."""
    sampling_s: float = 0.0
    """The seconds since this engine sampled its first token of the turn."""
    routing: tuple[bytes, ...] = ()
    """As in `Sampled`."""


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
    """An engine's report on itself. Its totals count from the engine's start."""

    report: EngineReported
    counters: KvCounters
    step_times: StepTimes | None = None
    warnings: tuple[str, ...] = ()
    """Warnings that are new since the last measurement."""


class EngineFacts(NamedTuple):
    where: str
    """A phrase that completes "loaded the model ...", such as "on cuda"."""
    capacity_tokens: int
    capacity_setting: str
    """The setting that a user changes to raise `capacity_tokens`."""
    model_context: int | None = None
    token_bytes: int = 0
    plan: MemoryPlan | None = None
    """The memory plan. Only an embedded engine has one."""

    def max_context(self, wanted: int | None, at_least: int) -> tuple[int, str | None]:
        """The usable context length, and a notice if that is less than `wanted`."""
        wanted = wanted or self.model_context or self.capacity_tokens
        limit, cause = self.capacity_tokens, f"{self.capacity_setting} allows no more"
        if self.model_context and self.model_context <= limit:
            limit, cause = self.model_context, "the model reads no more"
        if limit < at_least:
            more = (at_least - limit + BLOCK_TOKENS) * self.token_bytes
            raise InputError(
                f"{self.capacity_setting}: allows {limit:,} tokens, and this run's contexts reach "
                f"{at_least:,}. Raise it{f' by {more} or more' if more else ''}."
            )
        notice = f"contexts end at {limit:,} tokens, not {wanted:,}: {cause}"
        return min(wanted, limit), notice if limit < wanted else None


Deliver = Callable[[Iterable[Reply]], None]


class Engine(Protocol):
    """An inference engine. It replies through a `Deliver`, and samples only after a `load`."""

    facts: EngineFacts

    async def serve(self) -> None:
        """Run the engine until this call is cancelled or the engine fails."""

    async def accept(self, messages: Sequence[Message]) -> None: ...

    async def pause(self, free_memory: bool) -> None:
        """When it returns, every token so far is delivered, and none follows until `load`."""

    async def load(self, folder: Path, version: int) -> None: ...

    async def leave(self) -> None:
        """After a last pause: let a server answer its other users again."""

    async def measure(self, number: int) -> Measurement: ...


class Sampler(Protocol):
    """An engine, as an episode sees it."""

    def generate(self, request: Request) -> AsyncIterator[Reply]: ...

    def tell(self, message: Notice) -> None: ...
