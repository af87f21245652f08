"""A clue, such as "after spare valve", picks out one link of an entry by a phrase beside it.

A rare phrase would lead a search straight to its entry, and make all earlier hops needless. So
every clue but a trail's first must leave its entry out of the best results.
"""

import re
from collections.abc import Iterator
from functools import cache

from rollouts.envs.synthesized.browsing import RESULTS
from rollouts.envs.synthesized.library import (
    LINK,
    Library,
    own_text,
    passages_with,
    plain,
    sentences,
    targets,
)

ENTRIES_PER_RESULT = 100
"""One search result is checked per this many entries, or they would cover much of a small site."""
SENTENCE_WORDS = range(5, 70)
SIDES = ("after", "before")

_BEFORE_NOUNS = set(
    """the a an of for any each its with about in all on by from into between this these their some
    other no""".split()  # noqa: SIM905
)
_NO_NOUNS = _BEFORE_NOUNS | set(
    """and are but can could does from had has have how into may might must not now off one only
    other others out over same see shall should some such than that their them then there these
    they this those through too two under unless until upon use uses very via was were what when
    where whether which while who whose will within without would you your also both either more
    most above below after before again instead between because since per like just first last
    next new own given returns contains provides takes raises accepts makes allows calls means
    creates requires supports specifies defines becomes remains exists occurs fails section chapter
    table information details example examples case way order addition general particular time
    description documentation discussion rest end note across except among many much little latter
    former further right left several various kind kinds""".split()  # noqa: SIM905
)
_ENDS_NO_PHRASE = re.compile(r"(ed|ly|ing|ble|ous|ive|ful|al|ic|iest)$")
_NOUN = re.compile(r"\b(?:[Aa]n?|[Tt]he|[Ee]ach) (?:[a-z]+ )?([a-z]+) (?:of|is|that|has)\b")
_TOKEN = re.compile(r"[\w.'’/+-]*\w|[^\w\s]")  # noqa: RUF001


class Clues:
    def __init__(self, library: Library) -> None:
        self._library = library
        self.of = cache(self._of)
        self.hidden = cache(self._hidden)
        self._search = cache(library.search)
        self._results = min(RESULTS, 1 + len(library.entries) // ENTRIES_PER_RESULT)
        self._nouns = {noun for each in library.entries for noun in _NOUN.findall(each.text)}

    def follow(self, number: int, clue: str) -> list[int]:
        return links_by(clue, self._library.entries[number].text)

    def _of(self, number: int) -> dict[int, list[str]]:
        """An entry's clues, by the entry that they lead to. Empty unless it has several links."""
        text = self._library.entries[number].text
        whole, found = plain(text).lower(), dict[int, list[str]]()
        for line in own_text(text).split("\n") if len(targets(text)) > 1 else ():
            for sentence in sentences(line) if "|" not in line and LINK.search(line) else ():
                is_prose = len(plain(sentence).split()) in SENTENCE_WORDS
                for phrase in filter(self._is_noun, _phrases(sentence) if is_prose else ()):
                    for clue in (f"{side} {phrase}" for side in SIDES if whole.count(phrase) == 1):
                        for target in links_by(clue, line):
                            title = self._library.entries[target].title.lower()
                            if not any(word in title for word in phrase.split()):
                                found.setdefault(target, []).append(clue)
        return found

    def _is_noun(self, phrase: str) -> bool:
        """Whether the site uses the phrase's last word as a noun."""
        word = phrase.rpartition(" ")[2]
        return not self._nouns.isdisjoint([word, word.removesuffix("s"), word.removesuffix("es")])

    def _hidden(self, number: int, target: int) -> list[str]:
        """The clues from an entry to `target` whose phrase does not find that entry in a search."""
        clues = self.of(number).get(target, ())
        return [e for e in clues if number not in self._search(phrase_of(e), self._results)]


def phrase_of(clue: str) -> str:
    return clue.partition(" ")[2]


def links_by(clue: str, text: str) -> list[int]:
    """The links that a clue picks: the nearest on its side of each match that `find` shows."""
    found: list[int | str] = []
    for passage in passages_with(phrase := phrase_of(clue), text):
        before, is_whole, after = passage.lower().partition(phrase)
        if is_whole:
            found += targets(after)[:1] if clue.startswith("after") else LINK.findall(before)[-1:]
    return list(dict.fromkeys(map(int, found)))


def _phrases(sentence: str) -> Iterator[str]:
    """Runs of plain words after an article or a preposition, which are mostly noun phrases."""
    run: list[str] | None = None
    for token in [*_TOKEN.findall(sentence), "."]:
        if token.isalpha() and token.islower() and len(token) > 2 and token not in _NO_NOUNS:
            if run is not None:
                run.append(token)
            continue
        is_whole = token.lower() in _NO_NOUNS or token in (*".,;:()", "is", "to", "as", "or", "on")
        while run and _ENDS_NO_PHRASE.search(run[-1]):
            run.pop()
        if run and is_whole and len(run) <= 3:
            yield from (" ".join(run[place:]) for place in range(len(run)) if len(run[-1]) > 3)
        run = [] if token.lower() in _BEFORE_NOUNS else None
