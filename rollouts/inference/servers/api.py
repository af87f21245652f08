"""What Rollover needs of an inference server, whichever kind it is."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from rollouts.config.schema import Config

WHOLE_DISTRIBUTION = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
"""Sent with every call, because a server or a model may have defaults of its own."""


class Description(NamedTuple):
    model: str
    """As the server was given it at its start."""
    max_context: int
    kv_tokens: int
    max_batch: int


class ServerCall(NamedTuple):
    id: str
    """All have one length, because SGLang aborts every request whose id begins with a given one."""
    token_ids: Sequence[int]
    max_tokens: int
    temperature: float
    stop_ids: Sequence[int]
    seed: int
    salt: str
    """It finds only the KV that calls with the same salt have left."""
    distribution: Mapping[str, float] = WHOLE_DISTRIBUTION


class StreamChunk(NamedTuple):
    tokens: list[tuple[int, float]]
    """Those since the last piece, each with its log-probability."""
    labels: set[str]
    """Of the weights that have sampled for this call, as far as the server says."""
    is_last: bool


class Load(NamedTuple):
    """Its totals run from the server's start."""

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
    """It lets the server give up its GPU's memory."""
    memory_flag: str
    """It takes the share of a GPU's memory that the server may fill."""

    @staticmethod
    def command(model: Path, port: int, config: Config) -> tuple[list[str], dict[str, str]]:
        """The interpreter's arguments, and the variables, that start a server on loopback."""

    async def describe(self, temperature: float) -> Description:
        """It changes nothing. Raises `InputError`, naming the flag, if something is missing."""

    def generate(self, call: ServerCall) -> AsyncGenerator[StreamChunk]: ...

    async def abort(self, call_ids: Sequence[str]) -> None: ...

    async def pause(self) -> None:
        """Abort every call, and keep their KV."""

    async def free_memory(self) -> None:
        """Until the next `load`. The server must have `sleep_flag`, and its KV is lost."""

    async def load(self, folder: Path, label: str) -> None: ...

    async def resume(self) -> None: ...

    async def check_logprobs(self) -> None:
        """As `describe`, for what shows only in a sample."""

    async def read_load(self) -> Load: ...
