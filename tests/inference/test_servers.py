"""What only a server can do wrong. Faults are provoked in the stand-in for SGLang."""

import asyncio
from contextlib import ExitStack, aclosing

import pytest

from rollouts.base.errors import InputError, RunError
from rollouts.config.schema import Config, EngineConfig
from rollouts.inference.protocol import Forget
from rollouts.inference.servers import engine as server_engine
from rollouts.inference.servers.connect import ServerSetup, attached, started
from rollouts.inference.servers.http import Http, ServerError
from tests import tiny
from tests.inference.calling import calling
from tests.inference.streams import text
from tests.servers.launcher import HAS_GPU, OPTIONS

pytestmark = pytest.mark.slow


def call(servers, url, kind="sglang", **options):
    return calling(servers.models, EngineConfig(kind=kind, urls=(url,)), **options)


def refusal(servers, url, kind, **options):
    async def attach():
        async with call(servers, url, kind, **options):
            pass

    with pytest.raises(InputError) as caught:
        asyncio.run(attach())
    return str(caught.value)


@pytest.fixture
def url(servers):
    return servers.shared("sglang").url


@pytest.fixture
async def stand_in(url, monkeypatch):
    monkeypatch.setattr(server_engine, "ABORT_GRACE_S", 0.2)
    monkeypatch.setattr(server_engine, "FIRST_RETRY_S", 0.001)
    monkeypatch.setattr(server_engine, "POLL_INTERVAL_S", 0.01)
    async with aclosing(Http(url)) as http:
        yield http
        await http.post("/fault")


@pytest.mark.parametrize("fault", ["empty_abort", "ignores_abort"])
async def test_a_bad_abort_finishes_no_turn_and_mislabels_no_token(servers, url, stand_in, fault):
    async with call(servers, url, across_updates="recompute") as caller:
        await stand_in.post("/fault", {"name": fault})
        for stream in "abcd":
            await caller.ask(stream, text(5), 300)
        await caller.progress()
        await caller.update()
        assert not caller.finished
        await caller.finish()
        warnings = (await caller.engine.measure(0)).warnings
    assert {len(each) for each in caller.sampled.values()} == {300}
    assert caller.error(list(map(tiny.load, servers.models))) < 1e-3
    assert ["ignored an abort" in each for each in warnings] == [True] * (fault == "ignores_abort")


async def test_a_server_whose_calls_all_end_with_nothing_is_lost(servers, url, stand_in):
    async with call(servers, url) as caller:
        await stand_in.post("/fault", {"name": "aborts_everything"})
        await caller.ask("a", text(5))
        with pytest.raises(ServerError, match="its calls end with no token"):
            await caller.finish()
    assert not caller.finished


async def test_a_forgotten_turn_is_aborted_and_no_other(servers, url, stand_in):
    async def has_one_call():
        return (await stand_in.get("/model_info", dict))["calls"] == 1

    async with call(servers, url) as caller:
        for stream in ("t1", "t10"):
            await caller.ask(stream, text(5), 900)
        await caller.progress()
        await caller.engine.accept([Forget("t1")])
        await caller.until(has_one_call)
        await caller.progress()
    assert not caller.finished


async def test_its_load_figures_reach_the_report(servers, url, stand_in):
    async def is_pressed():
        report = await caller.report()
        return (report.preemptions, report.kv_used, report.free_tokens) == (3, 0.75, 0)

    async with call(servers, url) as caller:
        await asyncio.sleep(0.1)
        assert (await caller.report()).free_tokens == 16 * 1024
        figures = {"num_retracted_requests_total": 3, "token_usage": 0.75, "num_queue_reqs": 2}
        await stand_in.post("/fault", figures)
        await caller.until(is_pressed)


async def test_weights_that_someone_else_loads_stop_the_run(servers, url, stand_in):
    async with call(servers, url) as caller:
        order = {"model_path": str(servers.models[1]), "weight_version": "theirs"}
        await stand_in.post("/update_weights_from_disk", order)
        await caller.ask("a", text(5))
        with pytest.raises(RunError, match="weights that this run did not load, labelled 'theirs'"):
            await caller.finish()
    assert not caller.sampled


async def test_log_probabilities_without_the_temperature_are_refused(servers, url, stand_in):
    await stand_in.post("/fault", {"name": "original_logprobs"})
    with pytest.raises(InputError, match="without SGLANG_RETURN_ORIGINAL_LOGPROB"):
        async with call(servers, url):
            pass


async def test_a_server_of_another_model_is_refused(url, model):
    terms = ServerSetup(Config(engine=EngineConfig(kind="sglang")), "salt")
    with pytest.raises(InputError, match="whose head_dim is 64, and that of the run's model is 8"):
        async with attached(url, model, terms, print):
            pass


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_server_of_the_other_kind_is_refused(servers, kind):
    other = {"vllm": "sglang", "sglang": "vllm"}[kind]
    assert "Check the address, and engine.kind" in refusal(servers, servers.shared(kind).url, other)


@pytest.mark.exhaustive
def test_vllm_s_missing_flags_are_named(servers):
    with ExitStack() as stack:
        server = servers.start(
            stack, "vllm", without=["VLLM_SERVER_DEV_MODE", "--enable-scale-out"]
        )
        needs = "Start it with VLLM_SERVER_DEV_MODE=1 in its environment and --enable-scale-out"
        assert needs in refusal(servers, server.url, "vllm")


def test_sglang_s_missing_key_and_flag_are_named(servers):
    with ExitStack() as stack:
        url = servers.start(stack, "sglang", "--api-key=k", without=["--enable-metrics"]).url
        assert "Set ROLLOVER_ENGINE_API_KEY" in refusal(servers, url, "sglang")
        assert "Start it with --enable-metrics" in refusal(servers, url, "sglang", api_key="k")


def test_sglang_s_draft_model_is_refused(servers):
    with ExitStack() as stack:
        url = servers.start(stack, "sglang", "--speculative-draft-model-path=draft").url
        assert "without --speculative-draft-model-path" in refusal(servers, url, "sglang")


def test_sglang_s_stream_may_repeat_its_tokens_and_an_attached_server_is_left_awake(servers):
    async def sample(url):
        async with call(servers, url) as caller, aclosing(Http(url)) as http:
            await caller.ask("a", text(5), 200)
            await caller.finish()
            await caller.engine.pause(free_memory=True)
            assert not (await http.get("/model_info", dict))["is_released"]
        return caller

    with ExitStack() as stack:
        whole = ["--incremental-streaming-output"]
        server = servers.start(stack, "sglang", "--enable-memory-saver", without=whole)
        caller = asyncio.run(sample(server.url))
    assert len(caller.sampled["a"]) == 200
    assert caller.error(list(map(tiny.load, servers.models))) < 1e-3


async def test_a_server_on_part_of_a_gpu_gets_that_part_and_sleeps_for_an_update(
    servers, monkeypatch
):
    monkeypatch.setenv("FREE_GPU_PERCENT", "75")
    options = tuple(OPTIONS["sglang"].split()[2:])  # without --dtype
    config = Config(
        engine=EngineConfig(kind="sglang", python=servers.python("sglang"), options=options)
    )
    setup = ServerSetup(config, "salt")
    async with started(servers.models[0], setup, print, gpus=0.5, sleeps=True) as engine:
        http = engine._api._http
        settings = await http.get("/server_info", dict)
        assert (settings["mem_fraction_static"], settings["dtype"]) == (0.6, "bfloat16")
        await engine.pause(free_memory=True)
        assert (await http.get("/model_info", dict))["is_released"]
        await engine.load(servers.models[1], 0)
        assert not (await http.get("/model_info", dict))["is_released"]


async def test_vllm_wakes_from_its_sleep_with_the_new_weights(servers):
    """On a CPU, it takes every step of sleeping and waking but the release of memory."""
    if HAS_GPU:
        pytest.skip("the shared server is not started with --enable-sleep-mode")
    url = servers.shared("vllm").url
    async with (
        call(servers, url, "vllm", across_updates="recompute") as caller,
        aclosing(Http(url)) as http,
    ):
        caller.engine.shares_gpu = True
        await caller.ask("a", text(5), 200)
        await caller.progress()
        await caller.update(free_memory=True)
        assert not (await http.get("/is_sleeping", dict))["is_sleeping"]
        await caller.ask("b", text(5))
        await caller.finish()
    assert caller.error(list(map(tiny.load, servers.models))) < 1e-3


async def test_a_server_that_does_not_start_gives_its_own_reason(servers):
    engine = EngineConfig(kind="sglang", python=servers.python("sglang"), options=("--no-such",))
    with pytest.raises(ServerError, match=r"(?s)did not start.*unrecognized arguments: --no-such"):
        async with started(servers.models[0], ServerSetup(Config(engine=engine), "salt"), print):
            pass
