"""Phrases that pick out one link of an entry, and say little to a search engine.

A rare phrase would lead a search straight to its entry, and make all earlier hops needless. So
every clue but a trail's first must leave its entry out of the best results.
"""

import re
from collections.abc import Iterator
from functools import cache

from rollouts.envs.library import Library, own_text, plain, sentences, sentences_with, targets
from rollouts.envs.research import RESULTS

ENTRIES_PER_RESULT = 100
"""Of a small library, a full page of results would be too large a part."""
SENTENCE_WORDS = range(7, 70)

_BEFORE_NOUNS = {"the", "a", "an", "of", "for", "any", "each", "its", "with", "about", "in", "all"}
_NO_NOUNS = _BEFORE_NOUNS | set(
    """and are but can could does from had has have how into may might must not now off one only
    other others out over same see shall should some such than that their them then there these
    they this those through too two under unless until upon use uses very via was were what when
    where whether which while who whose will within without would you your also both either more
    most above below after before again instead between because since per like just first last
    next new own given returns contains provides takes raises accepts makes allows calls means
    creates requires supports specifies defines becomes remains exists occurs fails section chapter
    table information details example examples case way order addition general particular time
    description documentation discussion rest end note""".split()  # noqa: SIM905
)
_ENDS_NO_PHRASE = re.compile(r"(ed|ly|ing|ble|ous|ive|ful|ent|al|ic)$")
_TOKEN = re.compile(r"[\w.'’/+-]*\w|[^\w\s]")  # noqa: RUF001


class Clues:
    def __init__(self, library: Library) -> None:
        self._library = library
        self.of = cache(self._of)
        self.hidden = cache(self._hidden)
        self._search = cache(library.search)
        self._results = min(RESULTS, 1 + len(library.entries) // ENTRIES_PER_RESULT)

    def follow(self, number: int, phrase: str) -> list[int]:
        """Where a reader of that entry may get to with it."""
        return targets(" ".join(sentences_with(phrase, self._library.entries[number].text)))

    def _of(self, number: int) -> dict[int, list[str]]:
        """By the entry that they lead to. There are none where there is no choice of links."""
        text = self._library.entries[number].text
        whole, found = plain(text).lower(), dict[int, list[str]]()
        for sentence in sentences(own_text(text)) if len(targets(text)) > 1 else ():
            linked = targets(sentence)
            if len(linked) != 1 or len(sentence.split()) not in SENTENCE_WORDS or "|" in sentence:
                continue
            title = self._library.entries[linked[0]].title.lower()
            for phrase in _phrases(sentence):
                is_own = whole.count(phrase) == 1 and not any(e in title for e in phrase.split())
                if is_own:
                    found.setdefault(linked[0], []).append(phrase)
        return found

    def _hidden(self, number: int, target: int) -> list[str]:
        """Those that a search does not trace to the entry."""
        phrases = self.of(number).get(target, ())
        return [each for each in phrases if number not in self._search(each, self._results)]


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
        if run and is_whole and len(run) <= 3 and len(" ".join(run)) > 4:
            yield " ".join(run)
        run = [] if token.lower() in _BEFORE_NOUNS else None
