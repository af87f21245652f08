"""Canonicalizes URLs, so that each has one spelling."""

import re
from functools import lru_cache

from yarl import URL

MAX_URL_CHARS = 2000

_TRACKING = re.compile(r"(utm_\w+|fbclid|gclid|msclkid|phpsessid|jsessionid)=", re.IGNORECASE)


@lru_cache(maxsize=4096)
def canonical(address: str, base: str = "") -> str | None:
    """The URL without fragment, credentials or tracking, or None unless it is valid http(s)."""
    try:
        url = URL(base).join(URL(re.sub(r"[\t\r\n]", "", address).strip()))
        if url.scheme not in ("http", "https") or not url.host:
            return None
        pairs = [each for each in url.raw_query_string.split("&") if not _TRACKING.match(each)]
        query = "&".join(sorted(filter(None, pairs), key=lambda pair: pair.partition("=")[0]))
        text = f"{url.origin()}{url.raw_path}{'?' * bool(query)}{query}"
    except ValueError:
        return None
    return text if len(text) <= MAX_URL_CHARS else None


def origin_of(url: str) -> str:
    """The scheme, host and port of a canonical URL."""
    return url[: url.index("/", len("https://"))]


def page_of(url: str) -> str:
    return url.partition("#")[0]
