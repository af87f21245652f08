"""What reaches a model's endpoint, and what is reported when it fails."""

import socket
import time

import pytest

from rollouts.base.chat_api import TRIES, ApiError, ChatApi
from tests.sites import serve
from tests.synth.test_models import Number, completion


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0)


async def ask(url, timeout_s=30, **options):
    return await ChatApi(url, "m", 10, timeout_s).ask("?", Number, **options)


@pytest.mark.parametrize("key", ["", "ours"])
async def test_the_user_s_openai_and_proxy_variables_have_no_effect(monkeypatch, key):
    monkeypatch.setenv("ROLLOVER_API_KEY", key)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    custom = "authorization: private\ncontent-type: private\nX-Token: private"
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", custom)
    monkeypatch.setenv("no_proxy", "")
    with serve({}) as other, serve(lambda _: completion("Hi.")) as server:
        for name in ("OPENAI_BASE_URL", "http_proxy"):
            monkeypatch.setenv(name, other.url)
        assert await ask(server.url) == ("Hi.", 50)
    [seen] = server.requests
    assert "private" not in str(seen) and not other.requests
    assert seen.headers.get("authorization") == (f"Bearer {key}" if key else None)
    assert seen.headers["content-type"] == "application/json"


async def test_a_redirect_is_not_followed():
    with (
        serve({}) as other,
        serve(lambda _: (307, {"Location": other.url}, "")) as server,
        pytest.raises(ApiError, match="status 307"),
    ):
        await ask(server.url)
    assert len(server.requests) == 1 and not other.requests


@pytest.mark.parametrize("kind", ["application/json", "text/html"])
@pytest.mark.parametrize("body", ["<p>", "[]", "{}", '{"choices": [{}]}', '{"choices": {"a": 1}}'])
async def test_a_reply_of_another_shape_is_an_error(kind, body):
    reply = (200, {"Content-Type": kind}, body)
    with serve(lambda _: reply) as server, pytest.raises(ApiError, match="no chat completion"):
        await ask(server.url)


async def test_a_busy_server_is_tried_a_few_times():
    with serve(lambda _: (503, {}, "busy")) as server, pytest.raises(ApiError, match="503: busy"):
        await ask(server.url)
    assert len(server.requests) == TRIES


@pytest.mark.parametrize("is_patient", [False, True])
async def test_a_server_that_is_down_is_told_from_a_slow_one(is_patient):
    with socket.socket() as closed, pytest.raises(ApiError, match=r"(?i)connect"):
        closed.bind(("127.0.0.1", 0))
        await ask(f"http://127.0.0.1:{closed.getsockname()[1]}", 2, is_patient=is_patient)
    with serve(lambda _: time.sleep(2)) as server, pytest.raises(ApiError, match="in time"):
        await ask(server.url, 0.2, is_patient=is_patient)
