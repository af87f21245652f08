"""The relations that an entry states between its own subject and what it links to."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rollouts.envs.synthesized.library import LINK, own_text, plain, sentences
from synth.graph.phrases import ASIDES, PARTICIPLE, SUBJECT, WORD
from synth.tasks.traits import has_senses

NEAR_CHARS = 70


class Relation(NamedTuple):
    said: str
    """A pattern for the words that state it, just before the link."""
    predicate: str
    """How a question says it."""
    object: str | None = ""
    """A phrase for the object, if the predicate is not to be used. None if there can be several."""
    is_implied: bool = False
    """Whether other entries may state it in no such words, as "a Lisp editor" does."""


RELATIONS = {
    "raises": Relation(r"(?:will |may |can )?raises?", "can raise"),
    "returns": Relation(
        r"(?:(?:create|construct|build)s? and )?returns?(?: a new| an instance of)?",
        "returns an instance of",
    ),
    "subclass": Relation(
        r"(?:subclass of|subtype of|inherits from)", "is a subclass of", "the base class of {name}"
    ),
    "alias": Relation(r"(?:alias (?:of|for|to)|synonym for)", "is another name for", None),
    "based": Relation("based on", "is based on"),
    "derived": Relation(r"(?:(?:derived|descended) from|descendant of)", "is derived from"),
    "version": Relation(r"(?:version|revision) of", "is a version of"),
    "variant": Relation(r"(?:variant|dialect) of", "is a variant of"),
    "extension": Relation(r"(?:extension (?:of|to)|superset of)", "is an extension of"),
    "subset": Relation("subset of", "is a subset of"),
    "implementation": Relation("implementation of", "is an implementation of"),
    "wrapper": Relation(r"(?:wrapper (?:around|for|of|over)|wraps)", "is a wrapper around"),
    "successor": Relation(
        r"successor (?:to|of)", "is the successor to", "the predecessor of {name}"
    ),
    "predecessor": Relation(
        r"(?:predecessor|forerunner|precursor) (?:to|of)", "led to", "the successor to {name}"
    ),
    "similar": Relation(r"(?:similar to|analogous to|like)", "is similar to", None),
    "equivalent": Relation(r"(?:equivalent to|identical to|same as)", "is much the same as", None),
    "opposite": Relation(r"(?:opposite|inverse|reverse) of", "is the opposite of", None),
    "written": Relation(r"(?:written|implemented) in", "is written in"),
    "defined": Relation("defined in", "is defined in"),
    "used by": Relation("used by", "is used by", None),
    "used in": Relation("used in", "is used in", None),
    "returned": Relation("returned by", "is returned by", None),
    "replaced": Relation(
        r"(?:superseded|replaced) by", "was replaced by", "the replacement for {name}"
    ),
    "influenced": Relation(r"(?:influenced|inspired) by", "was influenced by"),
    "developed at": Relation(r"(?:developed|designed|written) at", "was developed at", None, True),
    "made": Relation(
        r"(?:developed|designed|invented|written|produced|created|made|built) by",
        "was made by",
        "",
        True,
    ),
    "runs": Relation(r"(?:runs|running) (?:on|under)", "runs on", None, True),
    "instead": Relation("use", "should be replaced with", "the replacement for {name}"),
    "for": Relation("for", "is meant for", "", True),
    "from": Relation("from", "comes from", "", True),
}

_LINK = rf" (?:the |an? )?(?P<label>{WORD}(?: {WORD}){{0,4}}(?:\(\))?) \[#(?P<target>\d+)\]"
_FOLLOWING = rf"that|which|with|for|in|if|when|but|except|instead|by|from|at|{PARTICIPLE} \w+"
_ALONE = rf"(?: object| instance)?(?=\.?$|[.;] |,? (?:\(|(?:{_FOLLOWING})\b))"
"""What follows a link that is the whole object, and is not one of a list."""
_SAID = {name: re.compile(rf"\b(?i:{e.said}) ") for name, e in RELATIONS.items()}
_STATED = {name: re.compile(rf"\b(?i:{e.said}){_LINK}{_ALONE}") for name, e in RELATIONS.items()}
_DEFINING = re.compile(SUBJECT)
_JUST_A_NOUN = re.compile(rf"An? (?:{WORD},? ){{1,6}}(?<!ed )(?<!ing )")
_A_WORD = re.compile(r"\b(?:term|name|word|synonym|abbreviation|acronym|slang|jargon) $")
_OWN = re.compile(r"(?:\0(?:\(\))?|This(?: \w+)?|It) (?:(?:is|was|works) (?:an? |the )?)?")
"""The start of a sentence about the entry itself. A null character stands for its title."""
_HEDGED = re.compile(r"\b(?:not|no|never|previously|formerly|in version)\b|n['’]t", re.I)  # noqa: RUF001


class Stated(NamedTuple):
    relation: str
    label: str
    target: int
    is_only: bool
    """Whether nothing else in the entry has the relation's words."""


def relations_of(title: str, entry: str) -> Iterator[Stated]:
    """Those that the entry states of its own subject, with one link as the object."""
    text = own_text(entry)
    near_links = " ".join(
        text[max(0, e.start() - NEAR_CHARS) : e.start()] for e in LINK.finditer(text)
    )
    if has_senses(text) or not near_links:
        return
    lines = text.split("\n")
    is_callable = lines[0].endswith(")") and f"{title.rpartition('.')[2]}(" in lines[0]
    is_headed = len(lines) > 1 and not plain(lines[0]).endswith((".", ")."))
    opening, said = sentences(lines[is_headed]), sentences(text)

    def is_own(name: str, sentence: str, before: str) -> bool:
        is_first = sentence in opening[:1]
        if name in ("for", "from"):  # "A debugger for", but not "A device waiting for"
            is_thing = _JUST_A_NOUN.fullmatch(before) and not _A_WORD.search(before)
            return is_first and not is_headed and bool(is_thing)
        if name == "instead":
            return bool(re.match(r"Deprecated|$", before)) and "] instead" in sentence
        if name == "raises" and is_callable and _is_only_exception(text):
            return True
        if is_first and _DEFINING.fullmatch(before):
            return name != "returns" or (is_callable and not before)
        is_fragment = not before and name != "similar"  # "Like X, it is" says less
        return (sentence in opening[:2] and (is_fragment or bool(_OWN.fullmatch(before)))) or (
            not before.startswith(("It ", "This is", "This was"))
            and bool(_OWN.fullmatch(before.replace(title, "\0", 1)))
        )

    for name, pattern in _STATED.items():
        for sentence in said if _SAID[name].search(near_links) else ():
            found = pattern.search(sentence)
            if found and not _HEDGED.search(sentence):
                before = ASIDES.sub("", plain(sentence[: found.start()]))
                if is_own(name, sentence, before):
                    is_only = len(_SAID[name].findall(text)) == 1
                    yield Stated(name, found["label"], int(found["target"]), is_only)


def could_state(relation: str, entry: str) -> bool:
    """Whether an entry has the words of a relation anywhere. If so, it is a rival answer."""
    return RELATIONS[relation].is_implied or bool(_SAID[relation].search(entry))


def _is_only_exception(text: str) -> bool:
    return len(set(re.findall(r"\w+(?:Error|Exception|Warning)\b", text))) <= 1
