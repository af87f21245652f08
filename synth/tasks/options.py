"""Command-line options, whose entries have several names and are known by their program's."""

import re
from itertools import takewhile
from typing import NamedTuple

from synth.site import Site

_OPTION = re.compile(r"(--?[\w?][\w-]*)(?:[ =[].*)?")


class Option(NamedTuple):
    names: tuple[str, ...]
    """The longest flag, then every other way to write it."""
    program: str


def option_of(site: Site, number: int) -> Option | None:
    """None unless the entry is an option, on a page that is named after its program."""
    concepts = site.graph.concepts
    if concepts[number].kind != "term" or not concepts[number].name.startswith("-"):
        return None
    terms = takewhile(lambda line: line.startswith("-"), concepts[number].text.split("\n"))
    forms = re.split(r"(?: \||,) (?=-)", ", ".join(terms))
    flags = [found[1] for each in forms if (found := _OPTION.fullmatch(each))]
    page = next(concepts[n] for n in site.graph.lineage(number) if concepts[n].kind == "page")
    are_alike = len(flags) == len(forms) and sum(e.startswith("--") for e in flags) <= 1
    if not (are_alike and re.fullmatch(r"[a-z][\w.-]+", page.name)):
        return None
    longest = max(flags, key=len)
    return Option(tuple(dict.fromkeys([longest, *flags, *forms, site.titles[number]])), page.name)
