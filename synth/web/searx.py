"""Searches the web through a SearXNG-compatible endpoint."""

import asyncio

import aiohttp
import msgspec
from msgspec import Struct

from rollouts.base.errors import RunError
from synth.web.fetch import AGENT
from synth.web.urls import canonical

RESULTS = 5
TRIES = 3
TIMEOUT_S = 30.0


class _Result(Struct):
    url: str = ""


class _Results(Struct):
    results: list[_Result]


async def search_web(endpoint: str, query: str) -> list[str]:
    """The URLs of the top results. The crawl decides whether they may be visited."""
    url = f"{endpoint.rstrip('/').removesuffix('/search')}/search"
    options = {"q": query, "format": "json"}
    timeout = aiohttp.ClientTimeout(TIMEOUT_S)
    async with aiohttp.ClientSession(timeout=timeout, headers={"User-Agent": AGENT}) as session:
        for attempt in range(TRIES):
            await asyncio.sleep(attempt)
            try:
                async with session.get(url, params=options, allow_redirects=False) as response:
                    response.raise_for_status()
                    found = msgspec.json.decode(await response.read(), type=_Results).results
                return list(filter(None, (canonical(each.url) for each in found)))[:RESULTS]
            except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
                problem = str(error) or "no reply in time"
    raise RunError(
        f"--search {endpoint}: {problem}. SearXNG must have json among its search.formats."
    )
