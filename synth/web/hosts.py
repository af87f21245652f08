"""Polite fetching from one host: it obeys robots.txt, a rate limit and Retry-After."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from protego import Protego

from synth.web.fetch import AGENT, MAX_ROBOTS_BYTES, FetchOutcome, FetchReply, FetchRequest
from synth.web.urls import origin_of

TRIES = 3
BACKOFF_S = 0.25
MAX_WAIT_S = 120.0
"""A host that asks for a longer wait is left alone until the next crawl."""
MAX_REDIRECTS = 10
UNLIMITED_CONNECTIONS = 4

Fetch = Callable[[FetchRequest], Awaitable[FetchReply]]


class WebHost:
    """One host. Its http and https origins share a rate limit, but each has its robots.txt."""

    def __init__(self, fetch: Fetch, interval_s: float) -> None:
        self._fetch, self._interval_s = fetch, interval_s
        self._next_at = 0.0
        self._connections = asyncio.Semaphore(1 if interval_s else UNLIMITED_CONNECTIONS)
        self._robots_lock = asyncio.Lock()
        # Each origin's robots.txt, or else the reply to give to all its requests.
        self._rules: dict[str, Protego | FetchReply] = {}
        self._closed: FetchReply | None = None  # the answer to all requests from now on

    async def get(self, request: FetchRequest) -> FetchReply:
        async with self._robots_lock:
            if (origin := origin_of(request.url)) not in self._rules:
                self._rules[origin] = await self._read_robots(origin, request.timeout_s)
        if isinstance(rules := self._rules[origin], FetchReply):
            return rules
        if not rules.can_fetch(request.url, AGENT):
            return FetchReply(FetchOutcome.FORBIDDEN)
        return await self._fetch_politely(request)

    async def _read_robots(self, origin: str, timeout_s: float) -> Protego | FetchReply:
        """Follows RFC 9309: a missing file allows everything, and a server error nothing.

        A redirect may lead to another host. One to a private address counts as no file.
        """
        url = f"{origin}/robots.txt"
        for _ in range(MAX_REDIRECTS):
            reply = await self._fetch_politely(
                FetchRequest(url, MAX_ROBOTS_BYTES, timeout_s, is_robots=True)
            )
            if reply.outcome is not FetchOutcome.REDIRECTED:
                break
            url = reply.detail
        is_private = reply.outcome is FetchOutcome.PRIVATE and origin_of(url) == origin
        if is_private or reply.outcome is FetchOutcome.FAILED:
            return FetchReply(reply.outcome, f"robots.txt: {reply.detail}")
        robots = Protego.parse(reply.body.decode("utf-8-sig", "replace"))
        if (delay_s := robots.crawl_delay(AGENT) or 0.0) > MAX_WAIT_S:
            return FetchReply(FetchOutcome.FORBIDDEN, f"its Crawl-delay is over {MAX_WAIT_S:g} s")
        self._interval_s = max(self._interval_s, delay_s)
        self._hold(self._interval_s)
        return robots

    async def _fetch_politely(self, request: FetchRequest) -> FetchReply:
        async with self._connections:
            for attempt in range(TRIES):
                while not self._closed and (wait_s := self._next_at - time.monotonic()) > 0:
                    await asyncio.sleep(min(wait_s, 1.0))
                if self._closed:
                    return self._closed
                self._hold(self._interval_s)
                reply = await self._fetch(request)
                self._hold(self._interval_s)
                if reply.retry_after_s is None:
                    break
                if reply.retry_after_s > MAX_WAIT_S:
                    problem = f"the host asks for a wait of {reply.retry_after_s:,.0f} s"
                    self._closed = FetchReply(FetchOutcome.FAILED, problem)
                self._hold(max(reply.retry_after_s, BACKOFF_S * 2**attempt * (attempt < TRIES - 1)))
        return reply

    def _hold(self, seconds: float) -> None:
        self._next_at = max(self._next_at, time.monotonic() + seconds)
