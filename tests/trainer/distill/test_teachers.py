import asyncio
from contextlib import aclosing, nullcontext

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from tokenizers import Tokenizer

from rollouts.base.errors import InputError, RunError
from rollouts.config.schema import ClusterConfig, Config, DistillConfig, TeacherConfig, TrainConfig
from rollouts.inference.servers.http import Http
from rollouts.inference.servers.process import free_port
from rollouts.inference.servers.vllm import Vllm
from rollouts.models.loading import best_device
from rollouts.trainer.distill import served
from rollouts.trainer.distill.teachers import Teachers
from rollouts.types.examples import Example, ScoreRequest
from tests import tiny

EXAMPLE = Example(token_ids=list(range(20, 50)), targets=[10, 11, 29])
MODEL_BYTES = 140_416


def all_teachers(teachers, words=None, **config):
    config = Config(teachers=tuple(teachers), train=TrainConfig(dtype="float32"), **config)
    return aclosing(Teachers(config, words or tiny.tokenizer(), best_device()))


def expected(folder):
    logprobs = tiny.plain_logprobs(tiny.load(folder), EXAMPLE.token_ids)[EXAMPLE.targets]
    return pytest.approx(logprobs.tolist(), abs=1e-3)


async def test_teachers_load_when_needed_and_those_in_memory_go_first(tmp_path):
    folders = [tiny.save_model(tmp_path / str(seed), seed=seed) for seed in range(3)]
    teachers = [TeacherConfig(domain=each.name, model=str(each)) for each in folders]
    fetched = []

    def fetch(number):
        fetched.append(number)
        return nullcontext(folders[number])

    async with all_teachers(
        teachers, distill=DistillConfig(memory_bytes=2 * MODEL_BYTES)
    ) as loaded:
        await loaded.examine(fetch, 1000)
        assert not loaded.teacher_cache.loaded
        for needed, loads in [([1], 1), ([0, 1, 2], 2), ([0, 1, 2], 1), ([0, 1, 2], 1)]:
            fetched.clear()
            score_requests = {
                7 + each: ScoreRequest(teacher=each, example=EXAMPLE) for each in needed
            }
            scores = await loaded.score(score_requests, fetch)
            assert scores == {7 + each: expected(folders[each]) for each in needed}
            assert len(fetched) == loads and len(loaded.teacher_cache.loaded) <= 2
    async with all_teachers(
        teachers, distill=DistillConfig(memory_bytes=MODEL_BYTES - 1)
    ) as loaded:
        with pytest.raises(InputError, match=r"teachers\[0\].*Raise distill.memory_bytes"):
            await loaded.examine(fetch, 1000)


async def test_a_server_that_is_not_there_is_refused_at_the_start():
    teacher = TeacherConfig(domain="d", url=f"http://127.0.0.1:{free_port()}")
    async with all_teachers([teacher], cluster=ClusterConfig(wait_s=1)) as loaded:
        with pytest.raises(InputError, match=r"teachers\[0\].*could not be reached"):
            await loaded.examine(None, 1000)


async def test_a_busy_server_is_asked_again_and_one_that_stays_so_stops_the_run(monkeypatch):
    """Against a stand-in."""
    monkeypatch.setattr(served, "RETRY_INTERVAL_S", 0.01)
    statuses = [503, 429, 200]

    async def complete(request):
        logprobs = [None, *(-each for each in (await request.json())["prompt"][1:]), 0]
        body = {"choices": [{"text": "", "logprobs": {"token_logprobs": logprobs}}]}
        return web.json_response(body, status=statuses.pop(0) if statuses else 503)

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    score_requests = {0: ScoreRequest(teacher=0, example=EXAMPLE)}
    async with Server(app) as server:
        teacher = TeacherConfig(domain="d", model="m", url=f"http://127.0.0.1:{server.port}")
        async with all_teachers([teacher], cluster=ClusterConfig(wait_s=2)) as loaded:
            assert await loaded.score(score_requests, None) == {0: [-30, -31, -49]}
            with pytest.raises(RunError, match=r"cannot score.*503"):
                await loaded.score(score_requests, None)


@pytest.mark.slow
async def test_vllm_scores_as_the_model_does_and_another_vocabulary_is_refused(servers):
    url = (await asyncio.to_thread(servers.shared, "vllm")).url
    async with aclosing(Http(url)) as http:  # earlier tests have left their own weights there
        await Vllm(http).load(servers.models[1], "teacher")
    teachers = [TeacherConfig(domain="d", url=url)]
    async with all_teachers(teachers) as loaded:
        await loaded.examine(None, 1000)
        with pytest.raises(InputError, match="max_context to 1016 or less"):
            await loaded.examine(None, 1024)
        full = Example(token_ids=[5] * 1016, targets=[1015])
        assert (await loaded.score({0: ScoreRequest(teacher=0, example=full)}, None))[0][0] < 0
        scores = await loaded.score({3: ScoreRequest(teacher=0, example=EXAMPLE)}, None)
    assert scores == {3: expected(servers.models[1])}

    swapped, larger = tiny.tokenizer(), tiny.tokenizer()
    text = swapped.backend_tokenizer.to_str().replace('"a"', '"@@"').replace('"b"', '"a"')
    swapped._tokenizer = Tokenizer.from_str(text.replace('"@@"', '"b"'))
    larger.add_tokens(["another", "and another"])
    for words in (swapped, larger):
        async with all_teachers(teachers, words) as loaded:
            with pytest.raises(InputError, match="another vocabulary"):
                await loaded.examine(None, 1000)
