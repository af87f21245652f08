"""The phrases of an entry that could be a whole answer. A model chooses among them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rollouts.envs.synthesized.library import sentences
from synth.graph.concepts import Concept
from synth.graph.phrases import ASIDES, FUNCTION_WORDS
from synth.tasks.cloze import YEAR, Cloze, cloze

SENTENCE_WORDS = range(3, 61)
MAX_ANSWER_WORDS = 5
PASSAGE_CHARS = 600

_NAME = r"(?:[A-Z][a-z]+|[A-Z]\.)(?: (?:[A-Z][a-z]+|[A-Z]\.|of(?= [A-Z])))+"
_UNITS = r"[kKMGT]i?[Bb]|[kMG]Hz|ms|[kcm]?[gm]|%|(?:milli|kilo|mega)?[a-z]{3,7}s"
_PHRASE = re.compile(
    rf"(?<=[a-z,] ){_NAME}"
    rf"|(?<=[Ii]n ){YEAR.pattern}\b"
    r"|(?<=version )\d+(?:\.\d+)+"
    r"|(?:(?<=default is )|(?<=efaults to )|(?<=default value is ))\d+(?:\.\d+)?(?=\.$|[.,] )"
    rf"|(?<= )\d[\d,]*(?:\.\d+)? ?(?:{_UNITS})\b"
)
_CLOSES = re.compile(
    rf"$|[.,;:](?: |$)| [(<]| (?:{FUNCTION_WORDS}|if|will|instead|around|ca|[a-z]+ed)\b"
)
_LISTED_AFTER = re.compile(r"(?: \([^)]*\))?(?:,? (?:and|or|nor)\b|, (?!which|but|an? |the )|/)")
_LISTED_BEFORE = re.compile(
    r"\b(?:and|or|nor|as|like|including|includes?|e\.g\.,?) (?:an? |the )?$"
)
_POINTS_AWAY = re.compile(
    r"[\[(]|Changed |.*(?:\b[Ss]ee\b|\bCompare\b|\bSection \d|\bTable \d|\||>>>)"
)
_GUESSABLE = {"true", "false", "none", "null"}


class Span(NamedTuple):
    text: str
    target: int | None
    """The entry that it links to."""
    cloze: Cloze


class Evidence(NamedTuple):
    sentence: str
    spans: list[Span]
    passage: str
    """The sentence with the text around it, which is what a solver gets."""


def evidence_in(concept: Concept) -> Iterator[Evidence]:
    """The sentences that have a possible answer. One of a list is none, as the others fit too."""
    text, end = concept.text, 0
    for sentence in sentences(text):
        start = text.index(sentence, end)
        end = start + len(sentence)
        is_prose = sentence[0].isupper() or sentence.startswith((concept.name, "(", "/"))
        bare = ASIDES.sub("", sentence)
        if not (is_prose and sentence.endswith(".")) or _POINTS_AWAY.match(bare):
            continue
        own = (e for e in concept.mentions if start <= e.start and e.end <= end)
        places: list[tuple[int, int, int | None]]
        places = [(e.start - start, e.end - start, e.target) for e in own]
        places += [
            (*found.span(), None)
            for found in _PHRASE.finditer(sentence)
            if not any(first < found.end() and found.start() < last for first, last, _ in places)
        ]
        spans = [
            Span(phrase, target, restated)
            for first, last, target in places
            if _stands_alone(sentence, first, last)
            and (phrase := sentence[first:last]).lower() not in concept.name.lower()
            and (restated := cloze(concept.name, sentence[:first], phrase, sentence[last:]))
        ]
        if spans and len(sentence.split()) in SENTENCE_WORDS:
            yield Evidence(sentence, spans, _passage(text, start, end))


def _stands_alone(sentence: str, first: int, last: int) -> bool:
    phrase, before = sentence[first:last], sentence[:first]
    # A common noun has too many other wordings to be graded.
    is_whole = _CLOSES.match(sentence, last) and re.search(r"[A-Z\d_(]", phrase)
    is_listed = _LISTED_AFTER.match(sentence, last) or _LISTED_BEFORE.search(before)
    is_short = 0 < len(phrase.split()) <= MAX_ANSWER_WORDS and phrase.lower() not in _GUESSABLE
    return bool(
        is_whole
        and is_short
        and not is_listed
        and not re.search(r'["\\]|^(?:Section|Chapter|Table|PEP) ', phrase)
    )


def _passage(text: str, start: int, end: int) -> str:
    """Whole sentences around a stretch of the text, with more before it than after."""
    first = max(0, end - PASSAGE_CHARS * 2 // 3)
    before = sentences(text[first:start])[first > 0 :] if first < start else []
    room = PASSAGE_CHARS - len(" ".join(before)) - (end - start)
    after = sentences(text[end : end + max(0, room)])
    after = after if end + room >= len(text) else after[:-1]
    return " ".join(" ".join([*before, text[start:end], *after]).split())
