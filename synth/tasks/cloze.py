"""Restates a sentence as a whole statement about its entry's subject, with a gap for an answer.

Reference texts leave their subject out: "A small glider, designed by Ilmar in 1968." A small model
asks well only once that is "Kestrel was designed by ___." It does not see what the gap hides.
"""

import re
from typing import NamedTuple

from synth.graph.phrases import ASIDES, FUNCTION_WORDS

GAP = "___"
MAX_WORDS = 20
YEAR = re.compile(r"(?:1\d|20)\d\d")


class Cloze(NamedTuple):
    statement: str
    openings: str
    """A pattern for the words of a question up to the subject's name. `{noun}` is the answer's."""


_YEAR, _RAISED = "\x01", "\x02"
"""Marks for a gap that is a year, and for one that "is raised"."""
_WORD = rf"(?!(?:{FUNCTION_WORDS}|not|no|never)\b)[\w/+'\"-]+"
_PAST = r"(?:[a-z]{2,}ed|written|built|made|born|begun)(?: [a-z]+ly)?"
_SELF = r"(?:(?:The )?\0(?: [a-z]+)?|It|He|She|This [a-z]+)"
"""The subject of a sentence that is about the entry. A null character stands for its name."""
_PHRASE = rf"(?:an?|(?:one of )?the|[\w ]+'s) (?:(?:{_WORD}|and),? ){{0,9}}"
_DETAIL = r"(?:(?:for|from|with|of|based on|used \w+) [^,]+, (?:and )?)?"
"""A comma ends a detail, so what follows is about the subject again."""
_LEAD = (
    rf"(?:{_SELF} (?:is|was) )?(?:{_PHRASE}{_DETAIL}(?:(?:which|that) (?:is|was) )?)?"
    r"(?:(?:[a-z]+ly|first|now) )?"
)
_NOUNS = (
    "alias|synonym|subclass|version|variant|extension|subset|superset|dialect|implementation"
    "|successor|predecessor|descendant|division|subsidiary|revision|clone|compiler|interpreter"
    "|preprocessor|library|interface|simulator|debugger|emulator|precursor|derivative|member"
)
_THE = "(?:the |an? )?"
_WHICH = "(Which|What) {noun}"
_FORMS: dict[str, tuple[str, str]] = {
    "(?:The default(?: value)? is|Defaults to) ": (
        "The default value of {name} is {gap}",
        "What is the default value of",
    ),
    "(?:New|Added) in version ": ("{name} was added in version {gap}", "In which version was"),
    rf"{_LEAD}(?P<a>{_PAST})(?: (?:by|at|for) [^,;]+?)?,? in {_YEAR}": (
        "{name} was {a} in the year {gap}",
        "(When|In which year) was",
    ),
    rf"{_LEAD}(?P<a>(?:based|derived|descended) (?:on|from)|(?:similar|related) to) {_THE}": (
        "{name} is {a} {gap}",
        f"{_WHICH} is",
    ),
    rf"{_LEAD}(?P<a>(?:inspired|influenced|superseded|replaced|used|raised) by) {_THE}": (
        "{name} was {a} {gap}",
        f"{_WHICH} (is|was)",
    ),
    rf"{_LEAD}(?P<a>{_PAST}) (?:(?:in|at|for) [^,;]+? )?by {_THE}": (
        "{name} was {a} by {gap}",
        "Who [a-z]+",
    ),
    rf"{_LEAD}(?P<a>{_PAST}) (?:(?:in|by) [^,;]+? )?at {_THE}": (
        "{name} was {a} at {gap}",
        "Where was",
    ),
    rf"{_LEAD}(?P<a>{_PAST} (?:in|for|after|from|on)) {_THE}": (
        "{name} was {a} {gap}",
        f"{_WHICH} (is|was)",
    ),
    rf"{_LEAD}(?P<a>(?:{_NOUNS}) (?:of|for|to)) {_THE}": ("{name} is a {a} {gap}", f"{_WHICH} is"),
    rf"(?:{_SELF} |{_PHRASE}(?:which |that )?)?(?:runs|running) (?:on|under) {_THE}": (
        "{name} runs on {gap}",
        "(Which|What) platform does",
    ),
    rf"{_PHRASE}from {_THE}": ("{name} comes from {gap}", "Where does"),
    rf"(?=an? ){_PHRASE}for {_THE}": ("{name} was made for {gap}", f"{_WHICH} was"),
    rf"(?:{_SELF} )?(?:will |may )?raises? {_THE}": (
        "{name} raises {gap}{condition}",
        "(Which|What) exception does",
    ),
    rf"If (?P<a>[^,]+), (?:it |this \w+ )?(?:raises? {_THE}|{_THE}{_RAISED})": (
        "{name} raises {gap} if {a}",
        "(Which|What) exception does",
    ),
}
_PATTERNS = {re.compile(pattern, re.IGNORECASE): form for pattern, form in _FORMS.items()}
_CONDITION = re.compile(r" (?:if|when) [^,;()]+(?=\.$)")


def cloze(name: str, before: str, answer: str, after: str) -> Cloze | None:
    """None if it is not clear that the sentence says this of the subject."""
    before = re.sub(r" \([^()]*\)| <[^<>]*>", "", ASIDES.sub("", before)).replace(name, "\0", 1)
    is_year = YEAR.fullmatch(answer)
    before += _YEAR if is_year else _RAISED * bool(re.match(r" (?:is|will be) raised\.", after))
    condition = found[0] if (found := _CONDITION.match(after)) else ""
    for pattern, (form, openings) in _PATTERNS.items():
        if found := pattern.fullmatch(before):
            said = (found.groupdict().get("a") or "").replace("\0", name)
            said = said[:1].lower() + said[1:]
            text = form.format(name=name, gap=GAP, a=said, condition=condition)
            text = re.sub(r" is a (?=[aeio])", " is an ", text)
            return Cloze(f"{text}.", openings) if len(text.split()) <= MAX_WORDS else None
    return None
