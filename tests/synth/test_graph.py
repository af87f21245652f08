from graphlib import TopologicalSorter

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synth.graph.concepts import Edge, Name
from synth.graph.outline import Boilerplate, outline
from synth.graph.quantities import quantities
from synth.graph.store import read_graph
from synth.graph.taxonomy import Taxonomy
from synth.pydoc_site import render_site
from synth.web.markup import read_page
from tests.sites import MARKUPS, handbook, page, serve, survey

REFERENCE = """
<title>wrap - Docs</title><div class="navheader"><a href="/prev">Prev</a></div>
<section id="top"><h1>3.1. wrap — Wrapping text<a href="#top">¶</a></h1>
<p>Source: wrap.py</p><p>Breaks  long
 <b>lines</b> &amp; joins short ones.<script>x()</script></p>
<ul><li><a href="#classes">Classes</a></li></ul>
<h2 id="classes">Classes</h2>
<dl><dt id="wrap.Wrapper">class wrap.Wrapper(width=70)</dt><dd><p>Holds all the settings.</p>
  <dl><dt id="wrap.Wrapper.fill">fill(text, *, sep=", ")</dt><dt>refill</dt>
    <dd><p>Fills one paragraph, as <a href="other#x"> join </a> does.</p>
      <dl><dt>Returns</dt><dd><p>The text.</p></dd></dl>
      <pre>&gt;&gt;&gt; fill("a")
'a'</pre><p>New in version 3.10.</p></dd></dl>
  <p>It is not thread-safe.</p></dd></dl>
<h3>Note</h3><p>Classes may be subclassed.</p></section><footer>All rights reserved.</footer>
"""


def nodes_of(html):
    parsed, _ = read_page("http://h/wrap", html)
    return parsed, outline(parsed, Boilerplate())


def test_headings_and_definitions_become_concepts_with_their_own_text():
    parsed, nodes = nodes_of(REFERENCE)
    assert [(e.concept.name, e.concept.kind, e.parent, e.concept.text) for e in nodes] == [
        ("wrap", "page", None, "Source: wrap.py\nBreaks long lines & joins short ones."),
        ("Classes", "section", 0, "Note\nClasses may be subclassed."),
        (
            "wrap.Wrapper",
            "term",
            1,
            "class wrap.Wrapper(width=70)\nHolds all the settings.\nIt is not thread-safe.",
        ),
        (
            "wrap.Wrapper.fill",
            "term",
            2,
            'fill(text, *, sep=", ")\nrefill\nFills one paragraph, as join does.\n'
            "Returns: The text.\n>>> fill(\"a\")\n'a'\nNew in version 3.10.",
        ),
    ]
    fill, [link] = nodes[3].concept, nodes[3].links
    assert (fill.text[link.start : link.end], link.url) == ("join", "http://h/other#x")
    assert fill.url == "http://h/wrap#wrap.Wrapper.fill"
    assert nodes[0].concept.definition == "Breaks long lines & joins short ones."
    assert [each.kind for each in fill.facts] == ["definition", "example", "quantity", "quantity"]
    assert all(parsed.text[slice(*each.span)] == each.text for each in fill.facts)


@pytest.mark.parametrize(
    ("html", "name", "text"),
    [
        ("<h2>History<span>[<a href='?edit'>edit</a>]</span></h2>", "History", ""),
        ("<h2><button>2.3 Tutorial - Testing</button></h2>", "Tutorial - Testing", ""),
        ("<h3>int size(a)</h3>Counts.<button>Copy</button>", "size", "int size(a)\nCounts."),
        ("<dl><dt id=x>ON<br>OFF<dd>It holds.</dl>", "ON | OFF", "ON | OFF\nIt holds."),
        ("<dl><dt id=Oops>exception Oops<dd>It failed.</dl>", "Oops", "exception Oops\nIt failed."),
        ("<h2>Sums</h2><pre>>>> 1+1<br>2</pre>", "Sums", ">>> 1+1\n2"),
    ],
)
def test_other_generators_habits_are_read(html, name, text):
    concept = nodes_of(f"<h1>Page</h1>{html}")[1][1].concept
    assert (concept.name, concept.text) == (name, text)


TAGS = ["h1", "h2", "h3", "p", "dl", "dt", "dd", "ul", "li", "table", "tr", "td", "pre", "nav", "b"]
PIECES = [f"<{end}{tag}>" for tag in TAGS for end in ("", "/")]
PIECES += [
    '<a href="x#y">',
    "</a>",
    '<div id="i" class="menu">',
    "</div>",
    "<br>",
    " ",
    "¶",
    "Note",
]
PIECES += ["f(a)", "Size: 3 kg", "one two three four", "<main>"]


@given(st.lists(st.sampled_from(PIECES), max_size=60))
def test_any_markup_gives_an_outline_whose_spans_and_links_are_true(pieces):
    parsed, nodes = nodes_of("".join(pieces))
    for place, node in enumerate(nodes):
        assert node.concept.name and (node.parent < place if place else node.parent is None)
        assert all(parsed.text[slice(*each.span)] == each.text for each in node.concept.facts)
        assert all(0 <= each.start < each.end <= len(node.concept.text) for each in node.links)


@pytest.mark.parametrize(
    ("text", "stated"),
    [
        (
            "f(a, b='x,y', *, c=1) → int\nAdded in 2.10.",
            {"parameters": "3", "version added": "2.10"},
        ),
        ("int *f(void)\nThe default is 5.", {"parameters": "0"}),
        ("f(a[, b])\nNew in version 3.2: the b parameter.", {}),
        ("f(*args)", {}),
        ("put(Map<K, V> m)\nVersion: 3.10", {}),
        ("f\nDeprecated since version 3.10: The loop parameter.", {}),
        ("f(a)\nf(a, b)", {}),
        ("port (integer)\nIt listens here. The default is 5432.", {"default value": "5432"}),
        ("The default is 5 or more. Size: 3", {}),
        ("Top speed | 1,200 km\nAge: 4\nAge: 5", {"top speed": "1200"}),
    ],
)
def test_only_numbers_that_are_clearly_stated_are_quantities(text, stated):
    assert {e.attribute: ".".join(map(str, e.value)) for e in quantities(text)} == stated


@given(st.lists(st.tuples(st.sampled_from("abcdefg"), st.sampled_from("abcdefg")), max_size=40))
def test_no_order_of_proposals_makes_a_cycle_or_a_second_node_for_one_concept(proposals):
    taxonomy, parents = Taxonomy(), {}
    for pair in proposals:
        parent, child = (taxonomy.add(Name(name), content=name) for name in pair)
        tried = parents | {child: parents.get(child, set()) | {parent}}
        if taxonomy.connect(Edge(parent, child, "", "")):
            parents = tried
        else:
            with pytest.raises(ValueError, match="cycle"):
                TopologicalSorter(tried).prepare()
    TopologicalSorter(parents).prepare()
    edges = sorted((parent, child) for child, each in parents.items() for parent in each)
    assert sorted((edge.parent, edge.child) for edge in taxonomy.edges) == edges
    assert len(taxonomy) == len({name for pair in proposals for name in pair})


@pytest.mark.parametrize("markup", MARKUPS)
async def test_a_site_gives_its_own_outline_and_none_of_its_boilerplate(tmp_path, markup):
    pages, weights = handbook(markup)
    with serve(pages) as site:
        await survey(tmp_path, site.url)
    graph = read_graph(tmp_path)
    assert len(graph.concepts) == len(pages)
    for number, concept in enumerate(graph.concepts):
        assert "Acme Works" not in concept.text and "Our best" not in concept.text
        if concept.name in weights:
            _, chapter, root = (graph.concepts[each].name for each in graph.lineage(number))
            assert root == "Acme Handbook" and f">{concept.name}<" in pages[f"/{chapter}"]
            assert concept.definition.startswith("Joins a") and len(concept.mentions) == 3


async def test_a_page_stands_under_the_shortest_contents_that_it_links_back_to(tmp_path):
    shared = "<h2>Licence</h2><p>Free for all to use.</p>"
    pages = {
        "/": page("Home", "/index", "/part"),
        "/index": page("Index", "/leaf", "/other"),
        "/part": page("Part", "/leaf", "/other", "/x") + shared,
        "/leaf": '<nav><a href="/part">up</a></nav>' + page("Leaf") + shared,
    }
    with serve(pages) as site:
        await survey(tmp_path, site.url)
    graph = read_graph(tmp_path)
    edges = {(graph.concepts[e.parent].name, graph.concepts[e.child].name) for e in graph.edges}
    assert len(graph.concepts) == 5 and edges == {
        *(("Home", "Index"), ("Home", "Part"), ("Part", "Leaf")),
        *(("Part", "Licence"), ("Leaf", "Licence")),
    }


async def test_the_export_has_every_concept_and_the_place_of_every_fact(tmp_path):
    with serve(render_site()) as site:
        await survey(tmp_path, site.url)
    graph = read_graph(tmp_path)
    tables = {e.stem: pq.read_table(e).to_pylist() for e in (tmp_path / "parquet").iterdir()}
    names = [row["name"] for row in tables["concepts"]]
    assert len(names) == sum(not path.endswith(".pdf") for path in render_site())
    assert len(tables["edges"]) == len(names) - 1
    assert len(tables["links"]) == sum(len(each.mentions) for each in graph.concepts) > 0
    lineage = [
        names[each] for each in graph.lineage(names.index("json.decoder.JSONDecoder.decode"))
    ]
    assert lineage[1:] == ["json.decoder.JSONDecoder", "json.decoder", "json", "library"]
    texts = {row["url"]: row["text"] for row in tables["pages"]}
    assert len(tables["facts"]) > 1000
    assert all(texts[e["url"]][e["start"] : e["end"]] == e["text"] for e in tables["facts"])


def test_a_heading_s_empty_parentheses_are_no_count_of_parameters():
    assert quantities("key_id()\nkey_id(bytea) returns text") == []
    assert [each.value for each in quantities("key_id()\nThe same as key_id().")] == [(0,)]
