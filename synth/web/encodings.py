"""A page's text from its bytes, where what it declares is missing or wrong too."""

import codecs
import re
from contextlib import suppress

from charset_normalizer import from_bytes

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_DECLARATION = re.compile(rb"<(?:meta[^>]+charset|\?xml[^>]+encoding)\s*=\s*[\"']?([\w-]+)", re.I)
_AS_BROWSERS_READ = {
    "iso8859-1": "cp1252",
    "ascii": "cp1252",
    "gb2312": "gb18030",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
}


def decode(body: bytes, header_charset: str | None) -> str:
    for mark, name in _MARKS.items():
        if body.startswith(mark):
            return body.decode(name, "replace")
    in_page = _DECLARATION.search(body[:4096])
    declared = [_codec(header_charset), _codec(in_page and in_page[1].decode())]
    if in_page:  # it could be read as ASCII, so it is in none of these
        declared = [name for name in declared if not name.startswith(("utf-16", "utf-32"))]
    if declared[:1] == ["cp1252"]:  # many servers say so of everything
        declared.reverse()
    # Text in another encoding is next to never valid UTF-8, unless it has only seven bits.
    is_plain = body.isascii() or b"\0" in body[:200]
    for name in filter(None, [*declared, "utf-8"] if is_plain else ["utf-8", *declared]):
        with suppress(UnicodeError, LookupError):
            return body.decode(name)
    return _sniffed(body)


def _sniffed(body: bytes) -> str:
    mended = body.decode("utf-8", "replace")
    if 10 * mended.count("\ufffd") < len(re.findall(r"[^\0-\x7f]", mended)):
        return mended
    western = body.decode("cp1252", "replace")
    if not re.search(r"[^\0-\x7f]{4}|\ufffd", western):  # accents stand among plain letters
        return western
    guess = from_bytes(re.sub(rb"<[ -=?-~]*>", b" ", body)).best()
    return body.decode(guess.encoding, "replace") if guess else western


def _codec(label: str | None) -> str:
    try:
        name = codecs.lookup(label or "").name
    except (LookupError, ValueError):
        return ""
    return _AS_BROWSERS_READ.get(name, name)
