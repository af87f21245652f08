"""Sites on loopback, and the crawl and the writers without Ray."""

import json
import random
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from rollouts.analysis.progress import Progress
from rollouts.config.sources.synthesized import MixConfig
from synth.graph.outline import outline_encoded
from synth.graph.store import write_graph
from synth.graph_job import CrawlPlan, GraphJob
from synth.tasks.file import TaskRequest, write_tasks
from synth.web.crawl import Limits
from synth.web.fetch import Fetcher
from synth.web.scope import scope_of

DOCS = {
    "python": Path("/usr/share/doc/python3.11/html"),
    "postgresql": Path("/usr/share/doc/postgresql-doc-15/html"),
}


class Seen(NamedTuple):
    path: str
    headers: dict
    body: bytes
    at: float


class Served(NamedTuple):
    url: str
    requests: list

    @property
    def paths(self):
        return [each.path for each in self.requests]


@contextmanager
def _running(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.handle_error = lambda *_: None  # a client that has seen enough hangs up
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}/"
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def serve(answer):
    """`answer` is a dict by path, or a function of a `Seen`.

    It gives HTML, None for 404, or a status, headers and a body, which may be an iterator.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(seen := Seen(self.path, dict(self.headers), sent, time.monotonic()))
            found = answer(seen) if callable(answer) else answer.get(self.path)
            plain = (404, {}, "") if found is None else (200, {}, found)
            status, headers, body = found if isinstance(found, tuple) else plain
            self.send_response(status)
            for header in ({"Content-Type": "text/html"} | headers).items():
                self.send_header(*header)
            self.end_headers()
            for piece in [body] if isinstance(body, str | bytes) else body:
                self.wfile.write(piece.encode() if isinstance(piece, str) else piece)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with _running(Handler) as url:
        yield Served(url, requests)


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def serve_folder(folder):
    assert folder.is_dir(), f"{folder} is missing: .ci/run names the package to install"
    return _running(partial(_Files, directory=str(folder)))


def page(title, *paths, text=""):
    links = "".join(f'<li><a href="{path}">to {path}</a></li>' for path in paths)
    return f"<title>{title}</title><h1>{title}</h1><p>{text}</p><ul>{links}</ul>"


async def survey(folder, *urls, concepts=(), search_url=None, model=None, **limits):
    async def explore(pages, boilerplate):
        return outline_encoded(pages, boilerplate)

    plan = CrawlPlan(
        urls=urls, concepts=concepts, search_url=search_url, model=model, limits=Limits(**limits)
    )
    fetcher = Fetcher(scope := scope_of(urls))
    try:
        with write_graph(folder) as store:
            return await GraphJob(store, plan, scope, fetcher.fetch, explore).run()
    finally:
        await fetcher.close()


def synthesize(graph, out, count, mix=None, **options):
    """What the command would report, and the rows."""
    asked = TaskRequest(graph, out, count, mix=MixConfig(**mix or {}), **options)
    written = write_tasks(asked, Progress())
    return written, [json.loads(line) for line in out.read_bytes().splitlines()]


_NOUNS = "spring lever gasket bearing piston valve washer flange rotor bracket socket pulley"
_QUALITIES = "upper lower inner outer brass steel spare rear"
_CHAPTERS = ("Pumps", "Lathes", "Cranes", "Kilns", "Looms", "Mills", "Presses", "Drills")
_MARKUPS = {
    "semantic": "<title>{title} | Acme</title><header><h1>Acme</h1></header><nav>{menu}</nav>"
    "<main><h1>{title}</h1>{body}</main><footer>Made by Acme Works.</footer>",
    "divs": '<title>{title}</title><div id="a"><h1>Acme Works</h1><ul>{menu}</ul></div>'
    '<div class="b"><h2>{title}</h2>{body}</div><div>Made by Acme Works, all year round.</div>',
    "tables": "<HTML><TITLE>{title}</TITLE><BODY><TABLE><TR><TD><UL>{menu}</UL><TD>"
    "<H1>{title}</H1>{body}</TABLE><P>Made by Acme Works, all year round.",
}
MARKUPS = list(_MARKUPS)


def handbook(markup="semantic"):
    """A made-up site of 160 machines in eight chapters: its HTML by path, and each one's weight."""
    rng = random.Random(0)
    syllables = ["".join(each) for each in zip("bdfgklmnprstvz" * 5, "aeiou" * 14, strict=True)]
    names = sorted({"".join(rng.sample(syllables, 4)).title() for _ in range(160)})
    weights = dict(zip(names, rng.sample(range(100, 9000), len(names)), strict=True))
    phrases = [f"{one} {other}" for one in _QUALITIES.split() for other in _NOUNS.split()[:4]]
    menu = '<li><a href="/">Home</a><li><a href="/Pumps">Our best</a>'

    def html(title, body):
        return _MARKUPS[markup].format(title=title, menu=menu, body=body)

    def listing(items):
        return "<ul>" + "".join(f'<li><a href="/{e}">{e}</a></li>' for e in items) + "</ul>"

    pages = {"/": html("Acme Handbook", listing(_CHAPTERS))}
    for number, chapter in enumerate(_CHAPTERS):
        pages[f"/{chapter}"] = html(chapter, listing(names[number :: len(_CHAPTERS)]))
    for name in names:
        others = rng.sample([each for each in names if each != name], 3)
        one, two, three, four = rng.sample(_NOUNS.split()[4:], 4)
        pages[f"/{name}"] = html(
            name,
            f"<p>Joins a {one} to a {two}, and drives a {three} from a {four}.</p>"
            f"<table><tr><th>Weight</th><td>{weights[name]:,} kg</td></tr></table>"
            + "".join(
                f'<p>When the {phrase} is worn, use <a href="/{other}">{other}</a> instead.</p>'
                for phrase, other in zip(rng.sample(phrases, 3), others, strict=True)
            ),
        )
    return pages, weights
