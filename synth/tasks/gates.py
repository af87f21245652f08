"""Gates: the checks that a task must pass to be kept. Each writer applies those for its type."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from itertools import chain

from rollouts.envs.synthesized.browsing import RESULTS, results
from rollouts.envs.synthesized.library import normal, plain, words_of
from rollouts.types.synthesized import SynthesizedRow
from synth.site import Site

NEAR = 0.6
"""Two tasks are near-duplicates if the Jaccard similarity of their clues is at least this."""
ANSWER_SHARE = 0.01
PAGE_RESULTS = 3


class Gate(StrEnum):
    NO_MATERIAL = "nothing to ask"
    ONE_ANSWER = "more than one answer"
    ANSWER_IN_PROMPT = "the answer is in the prompt"
    NEEDLESS_CLUE = "a clue is not needed"
    ONE_SEARCH = "one search reveals the answer"
    SOLVER = "the solver fails"
    TOO_LONG = "the solver needs too many turns"
    NEAR_DUPLICATE = "a near-duplicate"
    COMMON_ANSWER = "the answer is too common"
    UNNOTICED = "no hidden test notices the fault"
    MALFORMED = "a malformed reply"
    UNSUPPORTED = "the source does not support it"
    NO_QUESTION = "no clear question"
    OTHER_ANSWER = "a blind solver finds another answer"
    KNOWN = "it needs no source"
    NEEDLESS_SOURCE = "a source is not needed"
    TOO_EASY = "too easy for the policy"
    TOO_HARD = "too hard for the policy"


class RejectedError(Exception):
    def __init__(self, gate: Gate) -> None:
        self.gate = gate


def require(condition: object, otherwise: Gate) -> None:
    if not condition:
        raise RejectedError(otherwise)


def mentions(text: str, name: str) -> bool:
    text, name = text.lower(), name.lower()
    return name in text and bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))


def keep_answer_out(prompt: str, answer: str) -> None:
    """Reject a prompt that contains the answer, or the last part of a dotted name."""
    last = answer.rpartition(".")[2]
    is_said = normal(answer) in prompt.casefold() or (not last.isdigit() and mentions(prompt, last))
    require(not is_said, Gate.ANSWER_IN_PROMPT)


def hide_from_search(site: Site, answer: int, queries: Iterable[str]) -> None:
    """Reject if a query shows the answer in twice as many results as the agent's tool returns."""
    for query in queries:
        found = site.library.search(query, 2 * RESULTS)
        is_shown = answer in found or mentions(results(site.library, found), site.titles[answer])
        require(not is_shown, Gate.ONE_SEARCH)


def hide_text_from_search(site: Site, answer: str, queries: Sequence[str]) -> None:
    """The same for an answer that is no entry. Nor may the first query's best page have it."""
    shown = [results(site.library, site.library.search(each, 2 * RESULTS)) for each in queries]
    shown += [site.pages.entries[each].text for each in site.pages.search(queries[0], 1)]
    require(not any(mentions(plain(each), answer) for each in shown), Gate.ONE_SEARCH)


def hide_from_page_search(site: Site, answer: int, prompt: str) -> None:
    pages = [site.pages.entries[each] for each in site.pages.search(prompt, PAGE_RESULTS)]
    require(all(page.title != site.page(answer) for page in pages), Gate.ONE_SEARCH)
    require(not any(mentions(e.text, site.titles[answer]) for e in pages[:1]), Gate.ONE_SEARCH)


class Novelty:
    """Rejects near-duplicates of earlier tasks of one type, and answers that are too common."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._with_clue: dict[str, list[int]] = defaultdict(list)
        self._answers: Counter[str] = Counter()

    def admit(self, row: SynthesizedRow) -> None:
        clues = {" ".join(words_of(each)) for each in row.clues}
        shared = Counter(chain.from_iterable(self._with_clue[each] for each in clues))
        overlaps = (n / (len(clues) + self._sizes[other] - n) for other, n in shared.items())
        require(max(overlaps, default=0) < NEAR, Gate.NEAR_DUPLICATE)
        answer = normal(row.answer)
        most = max(1, ANSWER_SHARE * len(self._sizes))
        require(self._answers[answer] + 1 <= most, Gate.COMMON_ANSWER)
        self._answers[answer] += 1
        for clue in clues:
            self._with_clue[clue].append(len(self._sizes))
        self._sizes.append(len(clues))
