"""An entry's definition, as words that can stand for its name in a question."""

import re
from collections import Counter
from functools import lru_cache
from typing import Literal, NamedTuple

from synth.graph.phrases import ASIDES, FUNCTION_WORDS
from synth.site import Site, first_sentence
from synth.tasks.traits import has_senses

WORDS = range(3, 36)
LEAST_VERB_USES = 3

_KINDS = "module|function|command|view|catalog|extension"
_AFTER_NAME = r"(?:(?P<dash>[—–-]) |(?P<is>is) (?=an? |the )|(?=[a-z]+[^sui]s ))"  # noqa: RUF001
_NAMED = re.compile(rf"(?:the (?:\w+ )?|an? )?\0+(?:\(\))?(?: (?:{_KINDS}))? {_AFTER_NAME}")
"""A sentence that begins with its subject's name, for which null characters stand."""
_OBJECT = r"(?:the|an?|all|one|whether|how|information|True)\b"
_NO_VERB = rf"(?i:{FUNCTION_WORDS}|if|see|also|unlike|while|after|given|this|just|only)\b"
_DOES = re.compile(rf"(?!{_NO_VERB})[A-Za-z][a-z]+[^su]s {_OBJECT}")
_TO_DO = re.compile(rf"(?!{_NO_VERB})[A-Za-z][a-z]+(?<!ed)(?<!ing) {_OBJECT}")
_CLAUSE = re.compile(r"(?:(?! (?:that|which|whose|where) ).)*\b(?:is|are|can|has|have|may|must)\b")
_THIS = re.compile(
    rf"Th(?:is|e) (?:{_KINDS}|method|class|parameter|variable|setting|option|form) "
    r"(?=[a-z]+[^sui]s )"
)
_ENDS_IN_AN_INITIAL = re.compile(
    r"(?:\bby (?:[A-Z]\w* )*[A-Z]|\b(?:[A-Za-z]\.)+[A-Za-z]|\b(?:Dr|Mr|Prof|St|vs))$"
)
_POINTER = re.compile(r" \(see [^()]*\)$")
_LEANS_ON_CONTEXT = re.compile(
    r"[“”]|\b(?:[Tt]hese|following|above|below|Section|Chapter|(?:by the|this) module)\b"
    r"|^(?:\(|(?:See|Like|Same|Similar|Part of|Also|However|For example|Note|If so)\b)|:$"
)


class Definition(NamedTuple):
    words: str
    grammar: Literal["does", "to do", "is"]

    @property
    def quoted(self) -> str:
        """The words as they stand within a sentence."""
        is_word = self.grammar != "is" or self.has_article or self.words.startswith("Raised ")
        return f"“{self.words[0].lower() + self.words[1:] if is_word else self.words}”"

    @property
    def has_article(self) -> bool:
        return bool(re.match(r"(?i)(?:an?|the|any) ", self.words))

    def phrase(self, noun: str) -> str:
        if self.grammar == "is" and self.has_article:  # it has its own noun
            return self.quoted
        link = {"does": "that", "to do": "used to", "is": "described as"}[self.grammar]
        return f"the {noun or 'thing'} {link} {self.quoted}"


def stands_alone(words: str) -> bool:
    """Whether a sentence needs nothing around it. One that ends in an initial was cut short."""
    return not (_LEANS_ON_CONTEXT.search(words) or _ENDS_IN_AN_INITIAL.search(words))


def definition_of(site: Site, number: int) -> Definition | None:
    """None unless the entry's first sentence says what the entry is or does."""
    concept = site.graph.concepts[number]
    sentence = ASIDES.sub("", first_sentence(concept))
    named = _NAMED.match(
        sentence.lower().replace(concept.name.lower(), "\0" * len(concept.name), 1)
    )
    words = _POINTER.sub("", sentence[named.end() if named else 0 :].removesuffix("."))
    is_whole = (sentence.endswith(".") or (named and named["dash"])) and len(words.split()) in WORDS
    if not (is_whole and stands_alone(words)) or has_senses(concept.text):
        return None
    if concept.kind == "term" and (this := _THIS.match(words)):
        return Definition(words[this.end() :], "does")
    if named and not named["dash"]:
        return Definition(words, "is" if named["is"] else "does")
    if named or concept.kind == "term":
        grammar: Literal["does", "to do", "is"]
        grammar = "does" if _DOES.match(words) else "to do" if _TO_DO.match(words) else "is"
        first = words.split()[0].lower()
        is_called = bool(named) or "(" in concept.text.partition("\n")[0]
        is_called |= concept.name.startswith("-")
        if grammar == "is" and first in _verbs(site) and words.split()[1] not in ("of", "for"):
            grammar = "does" if re.search("[^su]s$", first) else "to do" if is_called else "is"
        is_prose = grammar == "is" and not named and _CLAUSE.match(words)
        return None if is_prose else Definition(words, grammar)
    # Under a heading, a first sentence with a main verb is prose, and defines nothing.
    is_phrase = concept.kind == "page" and re.match("(?:An?|The) ", words)
    return Definition(words, "is") if is_phrase and not _CLAUSE.match(words) else None


@lru_cache(maxsize=1)
def _verbs(site: Site) -> set[str]:
    """The words that begin several of a site's definitions, and are plainly verbs there."""
    starts = (first_sentence(each) for each in site.graph.concepts if each.kind == "term")
    uses = Counter(e.split()[0].lower() for e in starts if _DOES.match(e) or _TO_DO.match(e))
    return {word for word, count in uses.items() if count >= LEAST_VERB_USES}
