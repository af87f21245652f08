"""Questions that describe each entry by its facts, and the name that they give a site."""

import asyncio
import re

import pytest

from rollouts.base.errors import InputError
from synth.graph.naming import site_names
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
        asked = r"In the Encyclopedia of Flight, which trainer is based on the glider "
        asked += r"described as “a glider for the hills of (\w+), "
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
        ("Vela", "A version of Tarn.", ""),
        ("Vela", "1. A language for schools.\n2. A glider for schools.", ""),
    ],
)
def test_an_entry_says_what_it_is(title, text, noun):
    assert traits_of(title, text).noun == noun


def test_an_entry_for_several_functions_is_told_from_one_with_several_signatures():
    assert has_synonyms("x.round(n)\nx.floor()\nRounds.") and not has_synonyms(
        "f(a)\nf(a, b)\nAdds."
    )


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
    cells = [Cell(kind, range(1, 2), weight, [0] * 50) for kind, weight in kinds.items()]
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
