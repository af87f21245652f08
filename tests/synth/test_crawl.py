import asyncio
import gzip
import time
from collections import Counter
from email.utils import formatdate
from itertools import pairwise, repeat

import pytest

from rollouts.base.errors import InputError, RunError
from synth.graph.store import read_graph, write_graph
from synth.web.crawl import MAX_ALIKE, Crawl, Limits
from synth.web.fetch import Fetcher, FetchOutcome, FetchReply, FetchRequest
from synth.web.hosts import WebHost
from synth.web.scope import Scope, is_public
from synth.web.urls import canonical
from tests.sites import handbook, page, serve, survey


def names(folder):
    return [each.name for each in read_graph(folder).concepts]


def redirect(target):
    return 302, {"Location": target}, ""


@pytest.mark.parametrize(
    "address",
    [
        *(
            "127.0.0.1",
            "127.8.9.1",
            "0.0.0.0",
            "10.0.0.1",
            "172.16.0.1",
            "192.168.1.1",
            "::1",
            "::",
        ),
        *("169.254.169.254", "100.100.100.200", "224.0.0.1", "255.255.255.255", "fd00:ec2::254"),
        *("fe80::1", "fe80::1%eth0", "fec0::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "::10.0.0.1"),
        *("2002:a00:1::", "2130706433", "0177.0.0.1", "0x7f.1", "127.1", "localhost", ""),
    ],
)
def test_a_private_address_is_refused_in_any_spelling(address):
    assert not Scope().permits(address, 80)


def test_a_private_address_is_allowed_only_as_it_was_named():
    assert all(map(is_public, ["93.184.215.14", "2606:4700::1", "::ffff:93.184.215.14"]))
    scope = Scope(frozenset({("wiki", 80)}), frozenset({("10.0.0.1", 80)}))
    assert scope.permits("10.0.0.1", 80)
    assert not scope.permits("10.0.0.1", 6379) and not scope.permits("10.0.0.2", 80)
    assert scope.holds("http://wiki/a")
    assert not any(map(scope.holds, ["http://wiki:81/", "http://wiki.example/", "http://a.wiki/"]))


async def test_the_rule_on_addresses_is_applied_before_a_socket_opens():
    fetcher = Fetcher(Scope())
    with serve({"/": page("A")}) as site:
        for url in (site.url, site.url.replace("127.0.0.1", "localhost")):
            assert (await fetcher.fetch(FetchRequest(url, 1000, 5))).outcome is FetchOutcome.PRIVATE
    await fetcher.close()
    assert not site.requests


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("HTTP://Example.ORG:80", "http://example.org/"),
        ("../c/./d%7Ee#top", "http://h/c/d~e"),
        (" x y\n.html ", "http://h/a/x%20y.html"),
        ("?b=2&utm_source=z&a=1", "http://h/a/b?a=1&b=2"),
        ("//user:secret@other/", "http://other/"),
        *((each, None) for each in ("mailto:a@h", "javascript:x()", "file:///etc", "http://[")),
        ("http://h:99999/", None),
        ("x" * 3000, None),
    ],
)
def test_a_url_has_one_spelling(address, url):
    assert canonical(address, "http://h/a/b") == url


async def test_no_link_or_redirect_leads_off_the_hosts_that_were_given(tmp_path):
    with serve({"/": page("Elsewhere")}) as other:
        pages = {"/": page("Home", other.url, "/away"), "/away": redirect(other.url)}
        with serve(pages | {"/robots.txt": redirect(other.url)}) as site:
            await survey(tmp_path, site.url)
            assert names(tmp_path) == ["Home"] and not other.requests
            with pytest.raises(RunError, match=f"host that was not given .{other.url}"):
                await survey(tmp_path, f"{site.url}away")
            await survey(tmp_path, site.url, other.url)
    assert names(tmp_path) == ["Home", "Elsewhere"]


async def test_robots_rules_and_tags_are_obeyed(tmp_path):
    rules = "\ufeffUser-agent: *\nDisallow: /\n\nUser-agent: rollover\nDisallow: /no\n"
    pages = {
        "/robots.txt": rules + "Allow: /no/yes\nDisallow: /*.php$\n",
        "/": page("Home", "/no/1", "/no/yes", "/a.php", "/moved", "/unlisted", "/closed")
        + '<a rel="external nofollow" href="/paid">x</a>',
        "/no/yes": '<meta name="robots" content="max-image-preview:none">' + page("Allowed"),
        "/moved": redirect("/no/2"),
        "/unlisted": '<meta name="ROBOTS" content="noindex">' + page("Unlisted", "/beyond"),
        "/beyond": page("Beyond"),
        "/closed": (200, {"X-Robots-Tag": "nofollow"}, page("Closed", "/behind")),
    }
    with serve(pages) as site:
        await survey(tmp_path, site.url)
    assert sorted(site.paths) == sorted(pages)
    assert names(tmp_path) == ["Home", "Allowed", "Closed", "Beyond"]
    assert site.requests[0].headers["User-Agent"] == "Rollover"


async def test_robots_txt_is_followed_to_another_host():
    async def fetch(request):
        replies = {
            "http://h/robots.txt": FetchReply(FetchOutcome.REDIRECTED, "http://other/rules"),
            "http://other/rules": FetchReply(
                FetchOutcome.FETCHED, body=b"User-agent: *\nDisallow: /a"
            ),
        }
        return replies.get(request.url, FetchReply(FetchOutcome.MISSING))

    host = WebHost(fetch, 0)
    outcomes = [(await host.get(FetchRequest(f"http://h/{e}", 99, 1))).outcome for e in "ab"]
    assert outcomes == [FetchOutcome.FORBIDDEN, FetchOutcome.MISSING]


async def test_a_server_error_on_robots_txt_allows_nothing(tmp_path):
    with serve({"/robots.txt": (500, {}, ""), "/": page("Home")}) as site:
        with pytest.raises(RunError, match=r"robots\.txt: status 500"):
            await survey(tmp_path, site.url)
        assert set(site.paths) == {"/robots.txt"}


@pytest.mark.parametrize(
    ("robots", "rate"), [(None, 10), ("User-agent: *\nCrawl-delay: 0.1", None)]
)
async def test_requests_to_a_host_keep_their_distance(tmp_path, robots, rate):
    pages = {"/": page("Home", *"abc"), "/robots.txt": robots} | {f"/{e}": page(e) for e in "abc"}
    with serve(pages) as site:
        await survey(tmp_path, site.url, rate=rate)
    assert len(site.requests) == 5
    assert all(later.at - one.at >= 0.1 for one, later in pairwise(site.requests))


async def test_http_and_https_share_a_rate_and_not_their_rules(tmp_path):
    times = []

    async def fetch(request):
        times.append(time.monotonic())
        if request.url == "http://h/robots.txt":
            return FetchReply(FetchOutcome.FETCHED, body=b"User-agent: *\nDisallow: /a")
        return FetchReply(FetchOutcome.MISSING)

    with write_graph(tmp_path) as store:
        crawl = Crawl(0, store, fetch, Scope(), Limits(rate=20))
        await crawl.walk(["http://h/a", "https://h/a", "http://h/b"])
    assert crawl.tally.outcomes == {FetchOutcome.FORBIDDEN: 1, FetchOutcome.MISSING: 2}
    assert len(times) == 4 and all(later - one >= 0.05 for one, later in pairwise(times))


@pytest.mark.parametrize("wait", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)])
async def test_retry_after_is_waited_for(tmp_path, wait):
    def answer(seen):
        is_first = site.paths.count("/") == 1
        return {"/": (429, {"Retry-After": wait()}, "") if is_first else page("Home")}.get(
            seen.path
        )

    with serve(answer) as site:
        await survey(tmp_path, site.url)
    assert names(tmp_path) == ["Home"] and site.requests[2].at - site.requests[1].at >= 0.99


async def test_a_host_that_asks_for_a_day_s_wait_is_left_alone(tmp_path):
    pages = {"/": page("Home", "/a", "/b"), "/a": (503, {"Retry-After": "86400"}, "")}
    with serve(pages) as site:
        report = await survey(tmp_path, site.url, rate=100)
    assert site.paths == ["/robots.txt", "/", "/a"] and report.crawl.outcomes["failed"] == 2


async def test_redirects_canonical_urls_and_copies_give_one_page(tmp_path):
    def claims(url):
        return f'<link rel="canonical" href="{url}">'

    cites = 'See <a href="/old">one</a>, <a href="/print">two</a> and <a href="/copy">three</a>.'
    pages = {
        "/": page("Home", "/loop", "/mistaken", "/endless", text=cites),
        "/old": redirect("/new"),
        "/new": page("New", text="Some text."),
        "/print": claims("/new") + page("New", text="Some text, to print."),
        "/copy": page("New", text="Some text."),
        "/loop": redirect("/loop"),
        "/mistaken": claims("/") + page("Mistaken"),
    }
    with serve(lambda e: pages.get(e.path) or redirect(f"{e.path}x")) as site:
        await survey(tmp_path, site.url)
    home, *others = read_graph(tmp_path).concepts
    assert [each.url for each in others] == [f"{site.url}new", f"{site.url}mistaken"]
    assert [each.target for each in home.mentions[:3]] == [1, 1, 1]
    assert len(site.paths) < 35


RUSSIAN = "Эта страница объясняет, как устроен насос и почему он иногда шумит по ночам."
JAPANESE = "このページでは、ポンプの仕組みと、夜に音がする理由について説明します。"
FRENCH = "Le café est très chaud, et la crème brûlée coûte déjà cinq euros à côté."


@pytest.mark.parametrize(
    ("text", "encoding", "header", "meta"),
    [
        (RUSSIAN, "koi8-r", "koi8-r", "windows-1251"),
        (RUSSIAN, "cp1251", None, "windows-1251"),
        (RUSSIAN, "cp1251", None, None),
        (RUSSIAN, "utf-8", None, None),
        (RUSSIAN, "utf-8", "nonsense", "nonsense"),
        (RUSSIAN, "utf-8-sig", "iso-8859-1", None),
        (RUSSIAN, "utf-16", None, None),
        (JAPANESE, "shift_jis", None, "Shift_JIS"),
        (JAPANESE, "shift_jis", None, None),
        ("It costs “5 €”.", "cp1252", "iso-8859-1", None),
        (FRENCH, "latin-1", None, None),
    ],
)
async def test_text_survives_its_encoding_and_gzip(tmp_path, text, encoding, header, meta):
    html = f'<meta charset="{meta}">' * bool(meta) + page("Home", text=text)
    kind = "text/html" + f"; charset={header}" * bool(header)
    headers = {"Content-Type": kind, "Content-Encoding": "gzip"}
    with serve({"/": (200, headers, gzip.compress(html.encode(encoding)))}) as site:
        await survey(tmp_path, site.url)
    assert read_graph(tmp_path).concepts[0].text == text


async def test_huge_endless_and_broken_replies_cost_only_themselves(tmp_path):
    def drip():
        while True:
            time.sleep(0.05)
            yield "x"

    pages = {
        "/endless": (200, {}, repeat("x" * 2**16)),
        "/declared": (200, {"Content-Length": str(10**12)}, ""),
        "/bomb": (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(10**8), 1)),
        "/drip": (200, {}, drip()),
        "/torn": (200, {"Content-Length": "1000"}, page("Torn")),
        "/film": (200, {"Content-Type": "video/mp4"}, repeat("x" * 2**16)),
        "/deep": "<h1>Deep</h1>" + "<div>" * 3000 + "text",
    }
    with serve(pages | {"/": page("Home", *pages, "/gone", "/picture.png")}) as site:
        report = await survey(tmp_path, site.url, max_page_bytes=10**6, timeout_s=2)
    assert names(tmp_path) == ["Home", "Deep"] and "/picture.png" not in site.paths
    wanted = {"fetched": 2, "too large": 3, "failed": 2, "not HTML": 1, "missing or refused": 1}
    assert report.crawl.outcomes == wanted


async def test_an_endless_calendar_ends_under_the_default_limits(tmp_path):
    def answer(seen):
        day = int(seen.path.partition("=")[2] or 0)
        later = (f"/?day={each}" for each in (day + 1, day - 1, day + 30, 2 * day + 365))
        return page(
            f"Events of {time.strftime('%A %d %B', time.gmtime(day % 9999 * 86400))}", *later
        )

    with serve(answer) as site:
        await survey(tmp_path, site.url)
    assert len(site.paths) < 5 * MAX_ALIKE


@pytest.mark.parametrize(
    ("limit", "value", "pages"), [("max_pages", 7, 7), ("max_depth", 2, 7), ("max_seconds", 2, 1)]
)
async def test_each_limit_ends_a_site_that_has_no_end(tmp_path, limit, value, pages):
    def answer(seen):
        time.sleep(5 * (limit == "max_seconds" and seen.path[-1] in "ab"))
        return page(seen.path, f"{seen.path}a", f"{seen.path}b")

    with serve(answer) as site:
        report = await survey(tmp_path, site.url, **{limit: value})
    assert len(names(tmp_path)) == pages and report.crawl.limits == {limit}


async def test_a_crawl_that_was_cut_short_asks_for_no_stored_page_again(tmp_path):
    with serve(handbook()[0]) as site:
        first = asyncio.create_task(survey(tmp_path / "cut", site.url))
        while len(site.paths) < 80:
            await asyncio.sleep(0.001)
        first.cancel()
        await asyncio.gather(first, return_exceptions=True)
        await survey(tmp_path / "cut", site.url)
        repeated = [path for path, count in Counter(site.paths).items() if count > 1]
        await survey(tmp_path / "whole", site.url)
    assert first.cancelled() and len(repeated) <= 5  # robots.txt, and those under way
    assert read_graph(tmp_path / "cut") == read_graph(tmp_path / "whole")


@pytest.mark.parametrize(
    ("given", "asked"), [("ETag", "If-None-Match"), ("Last-Modified", "If-Modified-Since")]
)
async def test_a_repeated_crawl_fetches_only_what_changed(tmp_path, given, asked):
    pages = {"/": page("Home", *"abcd")} | {f"/{e}": page(e.upper()) for e in "abcd"}
    sent = []

    def answer(seen):
        if not isinstance(html := pages.get(seen.path), str):
            return html
        if seen.headers.get(asked) == (stamp := formatdate(len(html), usegmt=True)):
            return 304, {}, ""
        sent.append(seen.path)
        return 200, {given: stamp}, html

    with serve(answer) as site:
        await survey(tmp_path, site.url)
        pages |= {"/": page("Home", *"acd"), "/b": None, "/c": (500, {}, "")}
        pages |= {"/a": page("Newer", "/e"), "/e": page("E")}
        sent.clear()
        await survey(tmp_path, site.url)
    assert sent == ["/", "/a", "/e"] and names(tmp_path) == ["Home", "Newer", "C", "D", "E"]


async def test_a_crawl_that_found_nothing_looks_again_the_next_time(tmp_path):
    with serve(pages := {"/": "<div id=app></div>"}) as site:
        with pytest.raises(RunError, match="JavaScript is not run"):
            await survey(tmp_path, site.url)
        pages["/"] = page("Home")
        await survey(tmp_path, site.url)
    assert names(tmp_path) == ["Home"]


def test_a_graph_s_directory_has_one_writer_and_is_never_a_folder_of_other_files(tmp_path):
    with write_graph(tmp_path / "graph"), pytest.raises(InputError, match="another crawl"):
        write_graph(tmp_path / "graph").__enter__()
    with pytest.raises(InputError, match="holds other files"):
        write_graph(tmp_path).__enter__()
    with pytest.raises(InputError, match="has no concept yet"):
        read_graph(tmp_path / "graph")
    with pytest.raises(InputError, match="holds no concept graph"):
        read_graph(tmp_path)
