"""What an entry is, and what it states about itself, read from the text that an agent sees."""

import re
from functools import lru_cache
from typing import NamedTuple

from rollouts.envs.synthesized.library import own_text, plain, sentences, words_of
from synth.graph.phrases import ASIDES, FUNCTION_WORDS, PARTICIPLE
from synth.graph.quantities import (
    DEFAULT,
    PARAMETERS,
    VERSION_ADDED,
    VERSION_DEPRECATED,
    YEAR,
    quantities,
)

OPENING_LINES = 4

_WORD = rf"(?!(?:{FUNCTION_WORDS})\b)[\w/+-]+"
_GENUS = re.compile(
    rf"{ASIDES.pattern}(?:An?|The) (?:(?:kind|type) of )?"
    rf"((?:{_WORD},? ){{0,5}}?(?=[a-z-]+\b){_WORD})"
    r"(?=\.$|,? (?:that|which|for|from|by|with|in|whose|where|used|written"
    rf"|{PARTICIPLE} (?:by|at|in|on|as|to))\b)"
)
_COMPOUND = re.compile(r"\b(?:programming|operating|file|database|text|data) \w+$")
_NAMED_KINDS = "module|view|catalog|table|function|command|statement|extension|program|pragma"
_SAID = re.compile(rf"The (?:({_NAMED_KINDS}) \0|\0 ({_NAMED_KINDS})) |This (module) ")
"""A sentence that says what its subject is. A null character stands for the title."""
_KEYWORD = re.compile(r"(class|exception|struct|type) ([\w.]+)")
_SIGNATURE = re.compile(r"(?:[\w.]+ \**)*([\w.]+)\(.*\)(?: ?(?:→|->) .+)?")
_BARE_NAME = re.compile(r"([\w.]*\w)")
_SETTING = re.compile(r"(\S+) \((boolean|integer|string|enum|floating point)\)")
_VAGUE = re.compile(
    rf"{PARTICIPLE}|.*(?:ly|ed|ing|[^s]s|ble)"
    r"|term|name|word|way|set|part|version|kind|type|form|thing|means|one"
    r"|variant|extension|abbreviation|synonym|alias|shortcut|instance|example|number|value|object"
    r"|be|first|last|same|original|superset|subset|dialect|successor|predecessor|implementation|project"
    r"|often|general|standard|common|simple|small|large|new|old|early|special|single|particular"
)
_FAMILIES = {"method": "function", "exception": "class", "view": "catalog", "table": "catalog"}
_STATED = {
    VERSION_ADDED: "that was added in version {}",
    VERSION_DEPRECATED: "that was deprecated in version {}",
    DEFAULT: "that defaults to {}",
    YEAR: "from {}",
}


class Traits(NamedTuple):
    noun: str
    """What it is, such as "exception" or "programming language". Empty if the text does not say."""
    words: frozenset[str]
    """The words of its title and its definition."""
    text: str

    @property
    def facts(self) -> tuple[str, ...]:
        """Relative clauses, such as "that was added in version 3.4"."""
        return _facts(self.text)

    def could_be(self, noun: str, fact: str) -> bool:
        """Whether a reader might take it to fit. This errs toward yes, to rule out rivals."""
        head, own = noun.rpartition(" ")[2], self.noun.rpartition(" ")[2]
        is_akin = _FAMILIES.get(head, head) == _FAMILIES.get(own, own) and head != "exception"
        fits = not noun or head == own or is_akin or head in self.words
        is_dated_so = fact.startswith("from ") and fact.removeprefix("from ") in self.text
        return fits and (not fact or is_dated_so or fact in self.facts)


def traits_of(title: str, entry: str) -> Traits:
    text = plain(own_text(entry))
    lines = text.split("\n")[:OPENING_LINES]
    genus = _genus(next(iter(sentences(lines[0])), ""))
    noun = "" if has_senses(text) else _declared(title, lines) or genus
    is_declared = bool(noun) and not genus
    words = words_of(title if is_declared else f"{title} {' '.join(lines)[:300]}")
    return Traits(noun, frozenset(words), text)


def has_synonyms(text: str) -> bool:
    """Whether several names share the entry. A question about it then has several answers."""
    declared = (_SIGNATURE.fullmatch(e) or _BARE_NAME.fullmatch(e) for e in text.split("\n")[:2])
    return len({each[1] for each in declared if each}) > 1


def has_senses(text: str) -> bool:
    """Whether an entry has numbered senses, as in a dictionary. It is then about several things."""
    return bool(re.search(r"^2\. ", text, re.MULTILINE))


def _declared(title: str, lines: list[str]) -> str:
    """The noun that a signature or a reference page's heading implies."""
    first, short = lines[0], title.rpartition(".")[2]
    if (keyword := _KEYWORD.match(first)) and keyword[2].endswith(short):
        return keyword[1]
    if (called := _SIGNATURE.fullmatch(first)) and called[1].endswith(short):
        return "function" if called[1] == title else "method"
    if (typed := _SETTING.fullmatch(first)) and typed[1] == title:
        return f"{typed[2]} setting"
    if title.isupper() and first.startswith(f"{title} — "):
        return "command"
    said = (_SAID.match(each.replace(title, "\0", 1)) for each in lines)
    found = next(filter(None, said), None)
    return found[found.lastindex] if found and found.lastindex else ""


def _genus(sentence: str) -> str:
    """The class that a definition puts its subject in: "A small language for" gives "language"."""
    if not (found := _GENUS.match(sentence)) or _VAGUE.fullmatch(head := found[1].split()[-1]):
        return ""
    compound = _COMPOUND.search(found[1])
    return compound[0] if compound else head


@lru_cache(maxsize=4096)
def _facts(text: str) -> tuple[str, ...]:
    facts = []
    for each in quantities(text):
        if each.attribute in _STATED:
            facts.append(_STATED[each.attribute].format(each.written))
        elif each.attribute != PARAMETERS:
            facts.append(f"whose {each.attribute} is {each.written}")
    return tuple(facts)
