"""Builds a `ServerEngine`, by attaching to a running server or by starting one."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from rollouts.base.errors import InputError
from rollouts.base.scratch import scratch_folder
from rollouts.config.schema import Config
from rollouts.inference.protocol import Deliver
from rollouts.inference.servers.api import ROUTING_FLAG
from rollouts.inference.servers.checks import check_model
from rollouts.inference.servers.engine import ServerEngine
from rollouts.inference.servers.http import Http, ServerError
from rollouts.inference.servers.process import free_port, server_process
from rollouts.inference.servers.sglang import Sglang
from rollouts.inference.servers.vllm import Vllm
from rollouts.models.routing import shape_to_replay

API_KEY_VARIABLE = "ROLLOVER_ENGINE_API_KEY"


class ServerSetup(NamedTuple):
    """What all the servers of a run have in common."""

    config: Config
    salt: str
    api_key: str | None = None


@asynccontextmanager
async def attached(
    url: str, model: Path, setup: ServerSetup, deliver: Deliver
) -> AsyncIterator[ServerEngine]:
    """Attach to a server. Raises `ServerError` if it does not answer, `InputError` if unfit."""
    config = setup.config
    async with aclosing(Http(url, setup.api_key)) as http:
        api = _kind(config)(http)
        try:
            server = await api.describe(config.sampling.temperature)
            warning = check_model(server.model, model)
            if (rank := config.train.lora_rank or 0) > server.max_lora_rank:
                raise InputError(f"cannot load adapters. Start it with {api.lora_flags} {rank}")
            if config.train.replay_routing and not server.gives_routing:
                raise InputError(f"gives no routing to replay. Start it with {ROUTING_FLAG}")
        except InputError as error:
            raise InputError(f"{api.name} at {url} {error}.") from error
        except ServerError as error:
            if error.status not in (401, 403):
                raise
            raise InputError(f"{url} wants its API key. Set {API_KEY_VARIABLE}.") from error
        engine = ServerEngine(api, url, server, config, setup.salt, deliver)
        engine.routing = shape_to_replay(model) if config.train.replay_routing else None
        engine.warnings += [warning] if warning else []
        yield engine


@asynccontextmanager
async def started(
    model: Path, setup: ServerSetup, deliver: Deliver, gpus: float = 0.0, sleeps: bool = False
) -> AsyncIterator[ServerEngine]:
    """Start a server and attach to it. Any `ServerError` gets the tail of the server's log.

    A server that `sleeps` frees its GPU memory for the trainer during each update.
    """
    config, kind = setup.config, _kind(setup.config)
    memory = await kind.memory_arguments(gpus, config.engine.python)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    arguments, variables = kind.command(model, port, config)
    arguments += ["--dtype", _dtype(config, gpus), *memory, *[kind.sleep_flag] * sleeps]
    arguments += [*[ROUTING_FLAG] * config.train.replay_routing, *config.engine.options]
    with (
        scratch_folder() as scratch,
        server_process(config.engine.python, arguments, variables) as process,
    ):
        try:
            async with aclosing(Http(url, setup.api_key)) as http:
                await process.wait_until_up(http)
            async with attached(url, model, setup, deliver) as engine:
                engine.shares_gpu, engine.adapter_link = sleeps, scratch / "adapter"
                yield engine
        except ServerError as error:
            raise ServerError(f"{error}. Its output ends:\n{process.log_tail()}") from error


def _dtype(config: Config, gpus: float) -> str:
    """Never "auto", with which SGLang would run a float32 checkpoint in float16."""
    if config.engine.dtype == "auto":
        return "bfloat16" if gpus else "float32"
    return config.engine.dtype


def _kind(config: Config) -> type[Vllm] | type[Sglang]:
    return Vllm if config.engine.kind == "vllm" else Sglang
