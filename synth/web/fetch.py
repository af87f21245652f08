"""One request, within limits of size and time. Redirects are left to the crawl."""

import socket
import time
import zlib
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import StrEnum
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct
from w3lib.encoding import html_to_unicode
from yarl import URL

from synth.web.markup import read_page
from synth.web.pages import Summary, digest
from synth.web.scope import Scope
from synth.web.urls import canonical

AGENT = "Rollover"
MAX_ROBOTS_BYTES = 2**19

_HTML = ("text/html", "application/xhtml+xml")
_UNTYPED = "application/octet-stream"
_GZIP = b"\x1f\x8b"


class FetchOutcome(StrEnum):
    FETCHED = "fetched"
    UNCHANGED = "unchanged"
    REDIRECTED = "redirected"
    MISSING = "missing or refused"
    NOT_HTML = "not HTML"
    TOO_LARGE = "too large"
    FAILED = "failed"
    FORBIDDEN = "forbidden by robots.txt"
    PRIVATE = "at a private address"


class PageVersion(Struct, frozen=True):
    """How to tell whether a page has changed."""

    etag: str = ""
    modified: str = ""
    digest: str = ""


class FetchRequest(Struct, frozen=True):
    url: str
    max_bytes: int
    timeout_s: float
    known: PageVersion = PageVersion()
    is_robots: bool = False


class FetchReply(Struct, frozen=True):
    outcome: FetchOutcome
    detail: str = ""
    """Where a redirect leads, or what went wrong."""
    retry_after_s: float | None = None
    version: PageVersion = PageVersion()
    summary: Summary | None = None
    body: bytes = b""
    """An encoded `Page`, or robots.txt."""


class _PrivateAddressError(RuntimeError):
    """A `RuntimeError`, so that aiohttp tries a host's other addresses and then re-raises it."""


class Fetcher:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=self._open_socket),
            headers={"User-Agent": AGENT, "Accept-Encoding": "gzip", "Accept": "text/html,*/*"},
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def fetch(self, request: FetchRequest) -> FetchReply:
        asked = {"If-None-Match": request.known.etag, "If-Modified-Since": request.known.modified}
        try:
            async with self._session.get(
                URL(request.url, encoded=True),
                headers={name: value for name, value in asked.items() if value},
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(request.timeout_s),
            ) as response:
                return _without_body(request, response) or await _with_body(request, response)
        except _PrivateAddressError:
            return FetchReply(FetchOutcome.PRIVATE)
        except TimeoutError:  # not retried, as an endless page would use up the timeout again
            return FetchReply(FetchOutcome.FAILED, f"no whole reply in {request.timeout_s:g} s")
        except (aiohttp.ClientError, zlib.error, ValueError) as error:
            return FetchReply(
                FetchOutcome.FAILED, str(error) or type(error).__name__, retry_after_s=0
            )

    async def close(self) -> None:
        await self._session.close()

    def _open_socket(self, found: Any) -> socket.socket:
        family, kind, protocol, _, (address, port, *_) = found
        if not self._scope.permits(address, port):
            raise _PrivateAddressError
        return socket.socket(family, kind, protocol)


def _without_body(request: FetchRequest, response: aiohttp.ClientResponse) -> FetchReply | None:
    status, headers = response.status, response.headers
    if status == 304 and request.known.digest:
        return FetchReply(FetchOutcome.UNCHANGED, version=request.known)
    if 300 <= status < 400 and (target := canonical(headers.get("Location", "-:"), request.url)):
        return FetchReply(FetchOutcome.REDIRECTED, target)
    if status in (408, 429) or status >= 500:
        return FetchReply(
            FetchOutcome.FAILED, f"status {status}", _wait_s(headers.get("Retry-After", ""))
        )
    if status != 200:
        return FetchReply(FetchOutcome.MISSING, f"status {status}")
    if request.is_robots:
        return None
    if response.content_type not in (*_HTML, _UNTYPED):
        return FetchReply(FetchOutcome.NOT_HTML, response.content_type)
    return (
        FetchReply(FetchOutcome.TOO_LARGE)
        if (response.content_length or 0) > request.max_bytes
        else None
    )


async def _with_body(request: FetchRequest, response: aiohttp.ClientResponse) -> FetchReply:
    limit, headers = request.max_bytes, response.headers
    received = bytearray()
    while len(received) <= limit and (chunk := await response.content.readany()):
        received += chunk
    body = bytes(received)
    if body.startswith(_GZIP) or headers.get("Content-Encoding") == "deflate":
        body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limit + 1)
    if request.is_robots:
        return FetchReply(FetchOutcome.FETCHED, body=body)
    if max(len(received), len(body)) > limit:
        return FetchReply(FetchOutcome.TOO_LARGE)
    modified = headers.get("Last-Modified", "")
    # A page that changed in this very second may change again under the same date.
    dated = "" if modified == headers.get("Date") else modified
    etag, dated = (each if each.isascii() else "" for each in (headers.get("ETag", ""), dated))
    version = PageVersion(etag, dated, digest(body))
    if version.digest == request.known.digest:
        return FetchReply(FetchOutcome.UNCHANGED, version=version)
    _, html = html_to_unicode(headers.get("Content-Type"), body, url=request.url)
    if response.content_type == _UNTYPED and not html.lstrip().startswith("<"):
        return FetchReply(FetchOutcome.NOT_HTML, _UNTYPED)
    page, summary = read_page(request.url, html, headers.get("X-Robots-Tag", ""))
    return FetchReply(
        FetchOutcome.FETCHED, "", None, version, summary, msgspec.msgpack.encode(page)
    )


def _wait_s(retry_after: str) -> float:
    if retry_after.strip().isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0
