"""A small linked site that needs no download: the standard library's reference, from pydoc.

Every package, module, class and function has a short page of its own, with its synopsis and
links to its members.
"""

import importlib
import inspect
import pydoc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from html import escape
from typing import Any

from aiohttp import web

MODULES = (
    *("argparse", "ast", "base64", "calendar", "cmd", "codecs", "collections", "configparser"),
    *("csv", "datetime", "difflib", "fnmatch", "fractions", "ftplib", "gettext", "gzip", "heapq"),
    *("imaplib", "inspect", "ipaddress", "locale", "mailbox", "math", "mimetypes", "pathlib"),
    *("pdb", "platform", "poplib", "queue", "random", "re", "sched", "secrets", "shutil"),
    *("smtplib", "socket", "statistics", "subprocess", "tarfile", "tempfile", "textwrap"),
    *("threading", "time", "traceback", "uuid", "warnings", "weakref", "zipfile"),
    *("asyncio", "asyncio.events", "asyncio.locks", "asyncio.queues", "asyncio.streams"),
    *("email", "email.charset", "email.header", "email.message", "email.parser", "email.utils"),
    *("http", "http.client", "http.cookiejar", "http.cookies", "http.server"),
    *("json", "json.decoder", "json.encoder", "logging", "logging.config", "logging.handlers"),
    *("urllib", "urllib.parse", "urllib.request", "urllib.robotparser"),
    *("xml", "xml.dom", "xml.dom.minidom", "xml.etree", "xml.etree.ElementTree"),
    *("xml.sax", "xml.sax.handler", "xml.sax.saxutils", "xml.sax.xmlreader"),
)


@asynccontextmanager
async def serve_site() -> AsyncIterator[str]:
    """Serves the site on a free loopback port, and yields the URL of its index."""
    pages = render_site()

    async def answer(request: web.Request) -> web.Response:
        if request.path not in pages:
            raise web.HTTPNotFound
        return web.Response(text=pages[request.path], content_type="text/html")

    app = web.Application()
    app.router.add_get("/{name:.*}", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
    finally:
        await runner.cleanup()


def render_site() -> dict[str, str]:
    """The HTML of every page, by path."""
    top = {name: importlib.import_module(name) for name in MODULES if "." not in name}
    pages = {"/": _page("library", "The Python standard library.", list(top), up=None)}
    unvisited: list[tuple[str, Any]] = list(top.items())
    while unvisited:
        name, thing = unvisited.pop()
        members = {f"{name}.{key}": member for key, member in _members(thing).items()}
        pages[f"/{name}"] = _page(name, _synopsis(thing), list(members), name.rpartition(".")[0])
        unvisited += members.items()
    return pages


def _members(thing: Any) -> dict[str, Any]:
    """The public, documented members that a module or class defines itself."""
    if inspect.isclass(thing):
        own = [key for key, member in vars(thing).items() if inspect.isroutine(member)]
        return _documented({key: getattr(thing, key) for key in own})
    if not inspect.ismodule(thing):
        return {}
    name = thing.__name__
    submodules = [each for each in MODULES if each.rpartition(".")[0] == name]
    own_members = {
        key: member
        for key, member in vars(thing).items()
        if (inspect.isclass(member) or inspect.isroutine(member))
        and (getattr(member, "__module__", None) or name).lstrip("_") == name
    }
    return _documented(own_members) | {
        each.rpartition(".")[2]: importlib.import_module(each) for each in submodules
    }


def _documented(members: dict[str, Any]) -> dict[str, Any]:
    return {
        key: member
        for key, member in sorted(members.items())
        if not key.startswith("_") and member.__doc__
    }


def _synopsis(thing: Any) -> str:
    return " ".join(pydoc.getdoc(thing).partition("\n\n")[0].split())


def _page(title: str, synopsis: str, members: list[str], up: str | None) -> str:
    items = "".join(
        f'<li><a href="/{escape(name)}">{escape(name.rpartition(".")[2])}</a></li>'
        for name in members
    )
    back = "" if up is None else f'<nav><a href="/{escape(up)}">up</a></nav>'
    return (
        f"<!doctype html><title>{escape(title)}</title>{back}"
        f"<h1>{escape(title)}</h1><p>{escape(synopsis)}</p><ul>{items}</ul>"
    )
