"""The flags that servers are started with, and the requests that put vLLM to sleep and wake it."""

from contextlib import aclosing
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollouts.config.schema import Config, EngineConfig
from rollouts.inference.servers.connect import ServerSetup, started
from rollouts.inference.servers.http import Http, ServerError
from rollouts.inference.servers.vllm import Vllm


@pytest.fixture
def command_line(tmp_path):
    """Starts an interpreter that only notes its arguments, on a GPU of which 60% is free."""
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\n[ "$1" = -c ] && exec echo 60 100\necho "$@" > "$0.arguments"\n')
    python.chmod(0o755)

    async def start(kind, gpus=0.0, sleeps=False, **settings):
        config = Config(engine=EngineConfig(kind=kind, python=str(python), **settings))
        with pytest.raises(ServerError, match="did not start"):
            async with started(Path("model"), ServerSetup(config, "salt"), print, gpus, sleeps):
                pass
        return python.with_suffix(".arguments").read_text()

    return start


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_server_is_always_given_its_dtype(command_line, kind):
    assert "--dtype float32" in await command_line(kind)
    assert "--dtype bfloat16" in await command_line(kind, gpus=1)
    assert "--dtype float32" in await command_line(kind, gpus=1, dtype="float32")


async def test_vllm_is_started_by_its_launcher_with_room_to_reload(command_line):
    line = await command_line("vllm", gpus=2)
    assert line.startswith("-m vllm.entrypoints.launchers.api_server.entry --model model ")
    assert "--gpu-memory-utilization 0.90" in line


async def test_a_share_of_a_gpu_is_given_in_each_server_s_own_terms(command_line):
    line = await command_line("vllm", gpus=0.4)
    assert "--gpu-memory-utilization 0.36" in line and "--enable-sleep-mode" not in line
    line = await command_line("sglang", gpus=0.4, sleeps=True)
    assert "--mem-fraction-static 0.60" in line and "--enable-memory-saver" in line


async def drive_vllm(cache=None, speculative=None):
    """Returns the description of a server with these settings, and the requests of an update."""
    model = {"model": "m", "max_model_len": 9, "logprobs_mode": "processed_logprobs"}
    settings = {"model_config": model, "scheduler_config": {"max_num_seqs": 1}}
    settings |= {"cache_config": cache or {}, "speculative_config": speculative}
    posted = []

    async def answer(request):
        if request.method == "POST":
            posted.append(request.path_qs)
        if request.path == "/metrics":
            return web.Response(text="vllm:kv_cache_usage_perc 0\n")
        return web.json_response({"vllm_config": settings})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app) as server, aclosing(Http(f"http://127.0.0.1:{server.port}")) as http:
        api = Vllm(http)
        description = await api.describe(1.0)
        posted.clear()
        await api.free_memory(keeps_weights=False)
        await api.load(Path("v1"), "v1")
    return description, posted


async def test_vllm_discards_its_weights_keeps_its_offloaded_kv_and_loads_before_its_kv_wakes():
    assert (await drive_vllm())[1] == [
        "/sleep?level=2&reset_connector=false",
        "/wake_up?tags=weights",
        "/collective_rpc",
        "/wake_up?tags=kv_cache",
        "/update_weight_version",
    ]


async def test_vllm_saves_its_weights_if_it_has_a_draft_model():
    _, posted = await drive_vllm(speculative={"method": "eagle3"})
    assert posted[0] == "/sleep?level=1&reset_connector=false"


@pytest.mark.parametrize(("limit", "warnings"), [(None, 1), (1.0, 1), (0.9, 0)])
async def test_a_vllm_server_that_fills_its_gpu_is_warned_of(limit, warnings):
    cache = {"enable_extensible_kv_cache": True, "gpu_memory_utilization": limit}
    description, _ = await drive_vllm(cache)
    assert sum("--gpu-memory-utilization 0.9" in each for each in description.warnings) == warnings
