"""The state of a turn while an engine samples it. Its tokens alone decide when it is finished."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollouts.inference.protocol import Reply, Request
from rollouts.scheduler.commands import Rank


@dataclass(eq=False)
class EngineTurn:
    request: Request
    rank: Rank = field(init=False)
    tokens: list[int] = field(init=False)
    kv_version: int = field(init=False)
    """The weight version under which the turn's context is looked up in the prefix cache."""
    unsent_logprobs: list[float] = field(default_factory=list)
    unsent_routing: list[bytes] = field(default_factory=list)
    """For the last so many tokens."""
    first_token_at: float | None = None

    def __post_init__(self) -> None:
        self.rank, self.tokens = self.request.rank, list(self.request.token_ids)

    @property
    def sampled(self) -> int:
        return len(self.tokens) - len(self.request.token_ids)

    @property
    def is_finished(self) -> bool:
        has_stopped = self.sampled > 0 and self.tokens[-1] in self.request.stop_ids
        return has_stopped or self.sampled == self.request.max_tokens

    def add(self, token: int, logprob: float, routing: bytes = b"") -> None:
        self.first_token_at = self.first_token_at or time.monotonic()
        self.tokens.append(token)
        self.unsent_logprobs.append(logprob)
        if routing or self.unsent_routing:
            self.unsent_routing.append(routing)

    def add_routing(self, routing: Sequence[bytes], tokens: int) -> None:
        """Late routing for the last `tokens` tokens. It may stop short of them, or go past."""
        if tokens:
            self.unsent_routing[-tokens:] = [*routing, *[b""] * tokens][:tokens]

    def choose_kv(self, version: int, lifetime: int) -> None:
        """Keep the turn's KV version. If it has none, or that has expired, use `version`."""
        own = self.kv_version if self.sampled else self.request.kv_version
        self.kv_version = version if own is None or own <= version - lifetime else own

    def reply(self, version: int, handed_over: bool = False) -> Reply:
        """Build a reply with the tokens sampled since the last one, and mark them as sent."""
        logprobs, self.unsent_logprobs = self.unsent_logprobs, []
        routing, self.unsent_routing = self.unsent_routing, []
        return Reply(
            routing=tuple(routing),
            stream=self.request.stream,
            token_ids=tuple(self.tokens[len(self.tokens) - len(logprobs) :]),
            logprobs=tuple(logprobs),
            version=version,
            kv_version=self.kv_version,
            finished=self.is_finished,
            handed_over=handed_over,
            sampling_s=time.monotonic() - self.first_token_at if self.first_token_at else 0.0,
        )
