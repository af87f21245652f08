"""The checks of a question that a model wrote, and of its answer. Those in code come first."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rollouts.envs.synthesized.browsing import is_one_of
from rollouts.envs.synthesized.library import words_of
from synth.graph.phrases import FUNCTION_WORDS
from synth.tasks.cloze import GAP
from synth.tasks.gates import Gate, keep_answer_out, mentions, require
from synth.tasks.steps import Steps

_IRREGULAR = {"wrote": "write", "written": "write", "built": "build", "made": "make"}
_DIRECTED = ("of", "to", "on", "for", "from", "after")


class Claim(NamedTuple):
    question: str
    answer: str
    passages: tuple[str, ...]
    """One for each source. The last has the answer."""
    aliases: tuple[str, ...] = ()

    def is_answer(self, given: str) -> bool:
        return is_one_of(given, self.answer, *self.aliases)


def check_wording(claim: Claim, subject: str, statement: str) -> None:
    """Requires a question that says all of the statement, and nothing that its source lacks."""
    question = claim.question
    for name in (claim.answer, *claim.aliases):
        keep_answer_out(question, name)
    asked, stated = _stems(question), _stems(statement.replace(GAP, ""))
    # The word before the gap holds the direction of a relation: "a version of", "made for".
    last = statement.partition(f" {GAP}")[0].rpartition(" ")[2]
    is_directed = last not in _DIRECTED or question.endswith(f" {last}?")
    is_whole = stated - _stems(f"{FUNCTION_WORDS} year") <= asked
    require(is_whole and is_directed and mentions(question, subject), Gate.NO_QUESTION)
    rest = _stems(question.partition(subject)[2])
    require(rest <= stated | _stems(f"{claim.passages[-1]} {FUNCTION_WORDS}"), Gate.UNSUPPORTED)


async def check_answer(steps: Steps, claim: Claim) -> None:
    """Requires that a solver who reads the sources finds this answer, and no other."""
    require(mentions(claim.passages[-1], claim.answer), Gate.UNSUPPORTED)
    given = await steps.answers(claim.question, claim.passages)
    found = [re.sub(r" \([^()]+\)$", "", each) for each in given]
    require(any(map(claim.is_answer, found)), Gate.OTHER_ANSWER)
    require(all(map(claim.is_answer, found)), Gate.ONE_ANSWER)


async def check_need(steps: Steps, claim: Claim, partial: Sequence[Sequence[str]] = ()) -> None:
    """Requires that the solver fails with no source, and with each `partial` set of passages."""
    for passages in ((), *partial):
        found = await steps.answers(claim.question, passages)
        is_known = any(claim.is_answer(each) or mentions(each, claim.answer) for each in found)
        require(not is_known, Gate.NEEDLESS_SOURCE if passages else Gate.KNOWN)


def _stems(text: str) -> set[str]:
    words = (_IRREGULAR.get(each, each) for each in words_of(text))
    return {re.sub(r"(?<=...)(?:ing|ed|er|or|es|e|s)$", "", word)[:6] for word in words}
