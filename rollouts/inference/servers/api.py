"""What Rollover needs of an inference server, whichever kind it is."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from rollouts.config.schema import Config
from rollouts.models.routing import RoutingShape

WHOLE_DISTRIBUTION = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
"""Sent with every call, because a server or a model may have defaults of its own."""
USABLE_MEMORY = 0.9
"""The fraction of its share of a GPU that a server fills. Loading new weights needs the rest."""
ADAPTER_NAME = "rollover"
ROUTING_FLAG = "--enable-return-routed-experts"


class Description(NamedTuple):
    model: str
    """The model's name or path, as given on the server's command line."""
    max_context: int
    kv_tokens: int
    max_batch: int
    warnings: tuple[str, ...] = ()
    max_lora_rank: int = 0
    """0 if it cannot load adapters as it runs."""
    gives_routing: bool = False


class ServerCall(NamedTuple):
    id: str
    """All have one length, because SGLang aborts every request whose id begins with a given one."""
    token_ids: Sequence[int]
    max_tokens: int
    temperature: float
    stop_ids: Sequence[int]
    seed: int
    salt: str
    """The prefix cache salt: a call reuses only the KV of calls with the same salt."""
    distribution: Mapping[str, float] = WHOLE_DISTRIBUTION
    routing: RoutingShape | None = None
    """Asks for the routing of the tokens that this call samples."""


class StreamChunk(NamedTuple):
    tokens: list[tuple[int, float]]
    """The tokens since the last chunk, each with its log-probability."""
    labels: set[str]
    """The labels of the weight versions that sampled this call, where the server reports them."""
    is_last: bool
    routing: Sequence[bytes] = ()
    """Of the call's tokens from its first. Only the last chunk has it."""


class Load(NamedTuple):
    """A server's load metrics. The totals count from the server's start."""

    label: str = ""
    waiting: int = 0
    kv_used: float = 0.0
    preemptions: int = 0
    hit_tokens: int = 0
    token_gaps: float = 0.0
    token_gaps_s: float = 0.0


class Api(Protocol):
    name: str
    context_flag: str
    sleep_flag: str
    """The flag that lets the server release its GPU memory."""
    lora_flags: str
    """What a server must be started with to load adapters, for a message."""

    @staticmethod
    def command(model: Path, port: int, config: Config) -> tuple[list[str], dict[str, str]]:
        """The Python arguments and environment variables that start a server on loopback."""

    @staticmethod
    async def memory_arguments(gpus: float, python: str | None) -> list[str]:
        """The flags that keep a server, which is about to start, within its share of `gpus`."""

    async def describe(self, temperature: float) -> Description:
        """Read the server's settings. Raises `InputError`, naming the flag, if one is wrong."""

    def generate(self, call: ServerCall) -> AsyncGenerator[StreamChunk]: ...

    async def abort(self, call_ids: Sequence[str]) -> None: ...

    async def pause(self) -> None:
        """Abort every call, and keep their KV."""

    async def free_memory(self, keeps_weights: bool) -> None:
        """Give up the GPU until the next load, which needs `sleep_flag`. KV is discarded."""

    async def load(self, folder: Path, label: str) -> None: ...

    async def load_adapter(self, folder: Path, label: str) -> None:
        """Sample with this LoRA adapter, in place of any other, until the next `load`."""

    async def resume(self) -> None: ...

    async def check_logprobs(self) -> None:
        """Raise `InputError` if a test sample shows log-probabilities without the temperature."""

    async def read_load(self) -> Load: ...
