"""What every engine promises. SGLang is a stand-in, unless --sglang names a real one."""

import asyncio
from functools import partial
from itertools import cycle, islice

import pytest

from rollouts.config.schema import EngineConfig
from rollouts.inference.protocol import Forget, HandOver, Rerank
from tests import tiny
from tests.inference.calling import calling
from tests.inference.streams import text
from tests.servers.launcher import HAS_GPU

SERVERS = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("vllm", "sglang")]
LONG = 300
"""More than two of any engine's blocks."""


@pytest.fixture(params=["float32", "bfloat16", *SERVERS])
def kind(request):
    """The first two are the embedded engine."""
    return request.param


@pytest.fixture
def engine(kind, servers):
    is_embedded = "float" in kind
    settings = (
        {"dtype": kind} if is_embedded else {"kind": kind, "urls": (servers.shared(kind).url,)}
    )
    return lambda max_batch=None, **kv: calling(
        servers.models, EngineConfig(max_batch=max_batch, **settings), **kv
    )


@pytest.fixture
def rounding(kind):
    """Stale KV, another temperature or other weights are further off than this."""
    return 0.5 if kind == "bfloat16" or (HAS_GPU and kind != "float32") else 1e-3


@pytest.fixture(scope="module")
def models(servers):
    return list(islice(cycle(map(tiny.load, servers.models)), 200))


async def test_log_probabilities_have_the_temperature_and_none_of_the_model_s_defaults(
    engine, models, rounding
):
    async with engine() as caller:
        for turn in range(2):
            for stream, length in zip("abc", (1, 40, LONG), strict=True):
                await caller.ask(stream, text(length, turn), 20, temperature=0.6)
            await caller.finish()
    assert caller.error(models, temperature=0.6) < rounding < caller.error(models, temperature=1.0)


async def test_only_a_stop_token_or_the_budget_ends_a_turn(engine):
    async with engine() as caller:
        await caller.ask("a", text(4), 200, stop_ids=frozenset(range(100, 150)))
        for seed in range(8):  # hot, so that the model's own end token is among them
            await caller.ask(f"b{seed}", text(4), 150, temperature=2.0)
        await caller.finish()
    *before, last = caller.context.pop("a")[4:]
    assert last in range(100, 150) and not set(before) & set(range(100, 150))
    assert {len(each) for each in caller.context.values()} == {154}
    assert any(tiny.END in each[:-1] for each in caller.context.values())


async def test_a_turn_that_is_paused_often_keeps_its_budget_and_every_token_s_version(
    engine, models, rounding
):
    async with engine(across_updates="recompute") as caller:
        for stream in "abcdefgh":
            await caller.ask(stream, text(20), 100)
        for number in range(7):
            await caller.progress()
            await caller.update(free_memory=number % 2)
        await caller.finish()
    versions = list(map(caller.versions, "abcdefgh"))
    assert all(len(each) == 100 and each == sorted(each) for each in versions)
    assert max(len(set(each)) for each in versions) > 5
    assert caller.error(models) < rounding


async def test_pauses_and_company_change_no_sample(engine, kind, servers, rounding, request):
    if rounding > 1e-3:
        pytest.skip("in bfloat16, rounding differs with the batch")
    if kind == "vllm":
        reason = "on a CPU, vLLM's random stream starts again with each call"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError))
    async with engine(across_updates="recompute") as caller:
        await caller.ask("alone a", text(20), 60)
        await caller.finish()
        await caller.ask("paused a", text(20), 60)
        await caller.ask("b", text(9), 60)
        for _ in range(4):
            await caller.progress()
            await caller.update(servers.models[0])
        await caller.finish()
    assert len(set(caller.versions("paused a"))) > 1
    assert caller.context["paused a"] == caller.context["alone a"]


async def test_a_seed_decides_the_tokens(engine):
    async with engine() as caller:
        for stream in ("first a", "again a", "other b"):
            await caller.ask(stream, text(5), 20)
            await caller.finish()
    assert caller.context["first a"] == caller.context["again a"] != caller.context["other b"]


async def test_nothing_is_sampled_between_a_pause_and_the_next_load(engine):
    async with engine() as caller:
        await caller.ask("a", text(5), 400)
        await caller.progress()
        await caller.engine.pause(free_memory=False)
        before = len(caller.sampled["a"])
        await caller.ask("b", text(5))
        await asyncio.sleep(0.7)
        assert 0 < before == (await caller.report()).sampled_tokens
        await caller.update()
        await caller.finish()
    assert caller.versions("a") == [0] * before + [1] * (400 - before)
    assert caller.versions("b") == [1] * 6


async def test_old_kv_serves_its_own_trajectory_until_max_age_and_never_a_new_group(
    engine, servers, models, rounding
):
    async with engine(max_age=2) as caller:
        await caller.ask("old", text(LONG))
        await caller.finish()
        for version in (1, 2):
            await caller.update(servers.models[1])
            await caller.ask("old", text(3), 10)
            await caller.ask(f"new {version}", text(LONG), 10)
            await caller.finish()
    gaps = partial(caller.gaps, model=models[1])
    assert max(gaps("old", version=1)) > max(1, rounding)
    assert max(gaps("old", version=2) + gaps("new 1", version=1)) < rounding


async def test_a_pause_and_a_load_get_past_thousands_of_waiting_turns(engine):
    async with engine() as caller:
        caller.asked = 3000
        await caller.engine.accept([caller.request(f"s{n}", text(4, n), 200) for n in range(3000)])
        await caller.progress()
        await caller.update()
        await caller.progress()
        await caller.engine.pause(free_memory=False)
        await caller.engine.leave()
    assert len(caller.finished) < 100
    assert any(1 in caller.versions(stream) for stream in caller.sampled)


async def test_better_ranks_go_first_and_those_who_wait_are_reported(engine):
    async with engine(max_batch=1) as caller:
        await caller.ask("a", text(5), 400, rank=(0,))
        for rank, stream in enumerate("bcd", start=1):
            await caller.ask(stream, text(5, rank), rank=(rank,))
        await caller.engine.accept([Rerank("d", (0, 1))])
        await caller.progress()
        await caller.progress()
        assert (await caller.report()).queued == tuple(map(ord, "cbd"))
        await caller.finish()
        report = await caller.report()
    assert caller.finished == list("adbc")
    assert (report.sampled_tokens, report.queued) == (418, ())
    assert 0 < report.queued_s < report.request_s


async def test_a_hand_over_returns_the_tokens_so_far_and_a_forgotten_turn_ends(
    engine, models, rounding
):
    async with engine() as caller:
        await caller.ask("a", text(5), 500)
        await caller.progress()
        await caller.engine.accept([caller.request("b", text(5), 500), HandOver("a"), Forget("b")])
        assert caller.handed_over == ["a"] and 0 < (so_far := len(caller.sampled["a"])) < 500
        caller.asked = 0
        await caller.ask("a", [], 500)
        await caller.finish()
    assert (caller.finished, len(caller.sampled["a"]), caller.sampled["b"]) == (
        ["a"],
        so_far + 500,
        {},
    )
    assert caller.error(models) < rounding


async def test_a_group_s_prompt_is_found_again_and_counted(engine):
    async with engine() as caller:

        async def has_hit():
            return (await caller.engine.measure(0)).counters.hit_tokens >= 256

        await asyncio.sleep(0.1)
        for stream in "ab":
            assert not await has_hit()
            await caller.ask(stream, text(LONG))
            await caller.finish()
        await caller.until(has_hit)
