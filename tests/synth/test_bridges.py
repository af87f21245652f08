"""Questions that describe each entry by its facts, and the name that they give a site."""

import asyncio
import re

import msgspec
import pytest

from rollouts.base.errors import InputError
from rollouts.envs.synthesized.browsing import is_right
from rollouts.types.synthesized import SynthesizedRow
from synth.graph.naming import site_names
from synth.graph.quantities import YEAR, quantities
from synth.tasks.mix import Cell, by_supply, filled_by_search
from synth.tasks.relations import relations_of
from synth.tasks.traits import has_synonyms, traits_of
from tests.benchmarks.audit import audit
from tests.sites import serve, survey, synthesize
from tests.synth.gliders import LANDS, TRAINERS, entry, pages

TRAINER, GLIDER = next(iter(TRAINERS.items()))
LINK = f'<a href="/{GLIDER}">{GLIDER}</a>'


def write(tmp_path, changes=None, start="", **mix):
    site = pages() | {f"/{name}": entry(name, text) for name, text in (changes or {}).items()}
    site = {path: html + '<nav><a href="/">Up</a></nav>' for path, html in site.items()}
    with serve(site) as server:
        asyncio.run(survey(tmp_path / "graph", server.url + start))
    return synthesize(
        tmp_path / "graph", tmp_path / "tasks.jsonl", 99, {"types": {"bridge": 1}, **mix}
    )[1]


@pytest.mark.parametrize("start", ["", TRAINER])
def test_each_answer_is_the_true_one_wherever_the_crawl_began(tmp_path, start):
    rows = write(tmp_path, start=start)
    assert len(rows) >= 10
    for row in rows:
        asked = r"In the Encyclopedia of Flight, which trainer is based on "
        asked += r"“a glider for the hills of (\w+), "
        assert re.match(asked, row["prompt"])[1] == LANDS[TRAINERS[row["answer"]]]
    found = audit(tmp_path / "tasks.jsonl")
    assert (found["solved"], found["one search"]) == (1, 0)


@pytest.mark.parametrize(
    ("text", "is_kept"),
    [
        (f"A kite that is towed behind {LINK}.", True),
        (f"A trainer for two, loosely based on {LINK}.", False),
        (f"A trainer based on {GLIDER}.", False),
    ],
)
def test_a_question_that_another_entry_fits_is_not_kept(tmp_path, text, is_kept):
    changes = {
        [*TRAINERS][1]: text,
        TRAINER: f"A trainer based on {LINK}. {'It flies well. ' * 30}",
    }
    if is_kept:
        assert [row["answer"] for row in write(tmp_path, changes, domains={TRAINER: 1})] == [
            TRAINER
        ]
    else:
        with pytest.raises(InputError, match="no task of that mix"):
            write(tmp_path, changes, domains={TRAINER: 1})


@pytest.mark.parametrize(
    ("text", "relations"),
    [
        ("A small language derived from Lisp [#1].", ["derived"]),
        ("f(x)\nOpens it. Raises an OSError [#1] if it is gone.", ["raises"]),
        ("A language derived from Lisp [#1] and Algol [#2].", []),
        ("A compiler for a language derived from Lisp [#1].", []),
        ("f is not derived from Lisp [#1].", []),
        ("A language derived from the Lisp [#1] machine.", []),
        ("A dialect of Lisp [#1] written in C [#2].", ["variant", "written"]),
        ("A debugger for Lisp [#1]. Written in C [#2].", ["written", "for"]),
        ("A device waiting for Lisp [#1].", []),
        ("A rude name for Lisp [#1].", []),
        ("A tool. It reads files. Written in C [#2], they are small.", []),
        ("f(x)\nDeprecated since version 2.1: Use g() [#1] instead.", ["instead"]),
        ("f(x)\nUse g() [#1] for more.", []),
    ],
)
def test_a_relation_is_taken_only_where_it_is_the_subject_s_own(text, relations):
    assert [each.relation for each in relations_of("f", text)] == relations


@pytest.mark.parametrize(
    ("title", "text", "noun"),
    [
        ("os.chmod", "os.chmod(path, mode)\nChange the mode.", "function"),
        ("cmd.Cmd.onecmd", "Cmd.onecmd(str)\nInterpret it.", "method"),
        ("io.Busy", "exception io.Busy\nRaised when busy.", "exception"),
        ("work_mem", "work_mem (integer)\nSets the memory.", "integer setting"),
        ("DROP RULE", "DROP RULE — remove a rule", "command"),
        ("Vela", "(VL) A small programming language for schools.", "programming language"),
        ("Vela", "A small, cheap product sold by Tarn.", "product"),
        ("Vela", "A version of Tarn.", ""),
        ("Vela", "1. A language for schools.\n2. A glider for schools.", ""),
    ],
)
def test_an_entry_says_what_it_is(title, text, noun):
    assert traits_of(title, text).noun == noun


def test_an_entry_for_several_names_is_told_from_one_with_several_signatures():
    assert has_synonyms("x.round(n)\nx.floor()\nRounds.") and has_synonyms("m.A\nm.B\nModes.")
    assert not has_synonyms("f(a)\nf(a, b)\nAdds.") and not has_synonyms("E.BAD\nInvalid input")


@pytest.mark.parametrize(
    ("text", "year"),
    [
        ("(V) A dialect of Lisp developed at MIT AI Lab in 1966, known for its speed.", "1966"),
        ("A printer from Canon. Released in September 1994.", "1994"),
        ("A maker of drives, founded by A. Smith and B. Jones in 1979.", "1979"),
        ("A compiler for a language designed in 1970.", None),
        ("A language of 1968. It was released in 1975.", None),
        ("A language developed in 1970 and 1971.", None),
        ("A language that influenced the one developed in 1970.", None),
    ],
)
def test_a_year_is_taken_only_where_the_subject_was_made_in_it(text, year):
    assert [e.written for e in quantities(text) if e.attribute == YEAR] == [year] * bool(year)


YEARS = {glider: str(1930 + 7 * place % 24) for place, glider in enumerate(LANDS)}


def test_a_question_goes_on_from_a_named_entry_to_a_fact_that_only_the_next_states(tmp_path):
    told = f"A trainer based on {LINK}, which dates from {YEARS[GLIDER]}."
    plain = {e: f"A glider for hills. Designed in {year}." for e, year in YEARS.items()}
    rows = write(tmp_path, plain | {TRAINER: told})
    asked = r"According to the Encyclopedia of Flight, “(\w+)” is based on a certain glider\. "
    asked += r"In which year was that glider designed\?"
    found = {re.fullmatch(asked, row["prompt"])[1]: row["answer"] for row in rows}
    assert len(found) >= 5 and TRAINER not in found
    assert found == {each: YEARS[TRAINERS[each]] for each in found}
    assert audit(tmp_path / "tasks.jsonl")["solved"] == 1


def test_years_are_compared_within_a_kind(tmp_path):
    years = YEARS | {each: str(1960 + place) for place, each in enumerate(TRAINERS)}
    texts = {
        each: f"A {'trainer' if each in TRAINERS else 'glider'} for hills. Designed in {year}."
        for each, year in years.items()
    }
    rows = write(tmp_path, texts, types={"compare": 1})
    assert len(rows) >= 10
    for row in rows:
        assert len({each in TRAINERS for each in row["clues"]}) == 1
        ranked = sorted(row["clues"], key=years.get)
        truth = {"least": ranked[0], "most": ranked[-1], "order": ", ".join(ranked)}
        assert row["answer"] == truth[row["form"].removesuffix(" year")]


def test_a_mere_mention_is_a_type_of_its_own(tmp_path):
    towed = {TRAINER: f"A trainer that is towed behind {LINK}."}
    rows = write(tmp_path, towed, types={"bridge": 1, "mention": 1})
    [row] = [each for each in rows if each["type"] == "mention" or each["answer"] == TRAINER]
    assert (row["type"], row["answer"]) == ("mention", TRAINER)
    assert f"mentions “a glider for the hills of {LANDS[GLIDER]}" in row["prompt"]


def test_an_option_is_asked_for_by_its_program_and_graded_in_any_of_its_forms(tmp_path):
    options = """<title>tow | Encyclopedia of Flight</title><h1>tow</h1><dl>
    <dt id="f">-f rope</dt><dt>--fasten=rope</dt><dd><p>Tie the rope to the nose before each launch.
    </p></dd><dt id="F">-F</dt><dd><p>Drop the rope as soon as the glider is aloft.</p></dd></dl>"""
    with serve({"/": options}) as server:
        asyncio.run(survey(tmp_path / "graph", server.url))
    _, rows = synthesize(tmp_path / "graph", tmp_path / "t.jsonl", 9, {"types": {"search": 1}})
    rows = {each["answer"]: msgspec.convert(each, SynthesizedRow) for each in rows}
    assert re.search("tow to “tie the rope to the nose", rows["--fasten"].prompt)
    given = ["--fasten", "`-f`", "--fasten=rope", "-F", "-f or -F"]
    assert [is_right(each, rows["--fasten"]) for each in given] == [True] * 3 + [False] * 2
    assert [is_right(each, rows["-F"]) for each in given] == [False] * 3 + [True, False]


@pytest.mark.parametrize(
    ("titles", "name"),
    [
        ({"map.html": "Permuted Index", "index.html": "SQLite Home Page", "a": "Limits"}, "SQLite"),
        ({f"doc/{n}": f"Part {n} — Acme 2 docs" for n in range(3)} | {"": "2 Docs"}, "Acme 2 docs"),
        ({f"{n}": f"Acme Wiki - Page {n}" for n in range(3)}, "Acme Wiki"),
        ({"": "Welcome to Acme!", "guide/": "Guide"}, "Acme"),
        ({"": "Home", "a": "Pumps"}, ""),
    ],
)
def test_a_site_is_named_by_its_titles(titles, name):
    assert {*site_names({f"http://h/{path}": e for path, e in titles.items()}).values()} == {name}


def test_the_weight_that_bridges_cannot_fill_goes_to_search_alone():
    kinds = {"search": 20, "bridge": 60, "browse": 20}
    cells = [Cell(kind, range(1, 2), weight, [0] * 250) for kind, weight in kinds.items()]
    assert [each.weight for each in by_supply(cells)] == pytest.approx([74, 6, 20])
    assert [each.weight for each in filled_by_search(cells[::2], 100)] == [80, 20]


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        (
            "A trainer with a wooden frame.",
            "(call|is the name for) “a trainer with a wooden frame”",
        ),
        ("A trainer that was built by A. Maker.", None),
        ("A trainer that was built by Anna B. Maker.", None),
    ],
)
def test_a_search_asks_for_the_name_of_what_is_defined(tmp_path, text, asked):
    mix = {"types": {"search": 1}, "domains": {TRAINER: 1}}
    if asked:
        [row] = write(tmp_path, {TRAINER: text}, **mix)
        assert re.search(asked, row["prompt"]) and row["answer"] == TRAINER
    else:
        with pytest.raises(InputError, match="no task of that mix"):
            write(tmp_path, {TRAINER: text}, **mix)
