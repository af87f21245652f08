"""Asks a model behind an OpenAI-compatible endpoint for a JSON object, or for a turn of a chat.

Requests go to that endpoint alone, never through a proxy or a redirect. They carry the key in
one variable, and nothing from the user's OPENAI_* variables.
"""

import asyncio
import json
import os
import ssl
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from itertools import cycle
from typing import Any, NamedTuple, TypeVar

import msgspec

T = TypeVar("T")

KEY_VARIABLE = "ROLLOVER_API_KEY"
TRIES = 4
_tls_context = cache(ssl.create_default_context)


class ApiError(Exception):
    """The server gave no completion, even after retries."""


class RefusedError(ApiError):
    """The server refused this request as a bad one, as it does when a chat outgrows its context."""


class MalformedReplyError(Exception):
    pass


class Completion(NamedTuple):
    text: str
    tokens: int
    """The tokens of the prompt and the reply together, or 0 if the server does not count them."""


class ChatApi:
    def __init__(
        self,
        url: str,
        model: str,
        max_tokens: int | None,
        timeout_s: float,
        key: str = KEY_VARIABLE,
    ) -> None:
        """`key` is the name of the variable that holds the key."""
        self.counts: Counter[str] = Counter()
        self._url = f"{url.rstrip('/').removesuffix('/v1')}/v1"
        self._settings = {"model": model} | ({"max_tokens": max_tokens} if max_tokens else {})
        self._timeout_s, self._key = timeout_s, key
        self._takes_schemas = True

    async def ask(
        self,
        turns: str | Sequence[str],
        kind: type | None,
        temperature: float = 0,
        is_patient: bool = False,
    ) -> Completion:
        """Asks for a reply in the JSON schema of `kind`, or in free text if the server refuses it.

        `turns` is a prompt, or a chat in which the user has the first turn and the last.
        A server that is down or busy is tried `TRIES` times, or until the timeout if `is_patient`.
        """
        import openai  # This takes a second, and most commands never need it.

        failure = None

        def on_retry(_: object) -> None:
            nonlocal failure
            failure = sys.exception()  # The SDK's event does not hold the server's message.
            self.counts["retries"] += 1

        client = openai.AsyncOpenAI(
            base_url=self._url,
            api_key="unused",
            timeout=self._timeout_s,
            max_retries=sys.maxsize if is_patient else TRIES - 1,
            on_retry=on_retry,
            http_client=openai.DefaultAsyncHttpxClient(
                follow_redirects=False, trust_env=False, verify=_tls_context()
            ),
        )
        chat = zip(cycle(("user", "assistant")), [turns] if isinstance(turns, str) else turns)
        messages = [{"role": role, "content": content} for role, content in chat]
        body = {"messages": messages, "temperature": temperature}
        try:
            async with client, asyncio.timeout(self._timeout_s * (1 if is_patient else TRIES)):
                reply = await self._create(client, self._settings | body, kind)
            text = "".join(choice.message.content or "" for choice in reply.choices[:1])
            tokens = int(getattr(reply.usage, "total_tokens", 0) or 0)
        except (openai.APIError, TimeoutError) as error:
            cause = failure if isinstance(error, TimeoutError) else error.__cause__ or error
            fault = RefusedError if isinstance(error, openai.BadRequestError) else ApiError
            raise fault(f"{self._url}: {_error_text(cause)}") from error
        except (AttributeError, TypeError, ValueError) as error:  # The SDK validates no reply.
            raise ApiError(f"{self._url}: its reply is no chat completion: {error}") from error
        self.counts["requests"] += 1
        return Completion(text, tokens)

    async def _create(self, client: Any, body: dict[str, Any], kind: type | None) -> Any:
        import openai

        key = "".join(os.environ.get(self._key, "").split())
        # The SDK fills its default headers from OPENAI_* variables, so all of them are left out.
        headers = {name.title(): openai.omit for name in client.default_headers} | {
            "Authorization": f"Bearer {key}" if key else openai.omit,
            "Content-Type": "application/json",
        }
        create = partial(client.chat.completions.create, **body, extra_headers=headers)
        if kind and self._takes_schemas:
            try:
                return await create(response_format=_response_format(kind))
            except (openai.BadRequestError, openai.UnprocessableEntityError):
                self.counts["retries"] += 1
        reply = await create()
        self._takes_schemas = False  # Only now, since a refusal may have other causes.
        return reply


def _error_text(error: BaseException | None) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"status {response.status_code}: {response.text:.300}"
    return str(error or "") or "no reply in time"


def object_in(reply: str, kind: type[T]) -> T:
    """Returns the last JSON object in the reply that is a valid `kind`, ignoring other text."""
    text, problem = reply.rpartition("</think>")[2], "it has no JSON object"
    for start in [place for place, each in enumerate(text) if each == "{"][::-1]:
        try:
            _, end = json.JSONDecoder().raw_decode(text, start)
            return msgspec.json.decode(text[start:end], type=kind)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            problem = str(error)
    raise MalformedReplyError(problem)


def _response_format(kind: type) -> dict[str, Any]:
    schema = msgspec.json.schema(kind)
    schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
