"""The relations that an entry states between its own subject and what it links to."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rollouts.envs.synthesized.library import LINK, own_text, plain, sentences
from synth.tasks.traits import FUNCTION_WORDS, has_senses

NEAR_CHARS = 70


class Relation(NamedTuple):
    said: str
    """A pattern for the words that state it, just before the link."""
    predicate: str
    """How a question says it."""


RELATIONS = {
    "raises": Relation(r"(?:will |may |can )?raises?", "can raise"),
    "subclass": Relation(r"(?:subclass of|subtype of|inherits from)", "is a subclass of"),
    "alias": Relation(r"(?:alias (?:of|for)|synonym for)", "is another name for"),
    "based": Relation("based on", "is based on"),
    "derived": Relation(r"(?:derived|descended) from", "is derived from"),
    "version": Relation(r"(?:version|revision) of", "is a version of"),
    "variant": Relation(r"(?:variant|dialect) of", "is a variant of"),
    "extension": Relation(r"(?:extension (?:of|to)|superset of)", "is an extension of"),
    "subset": Relation("subset of", "is a subset of"),
    "implementation": Relation("implementation of", "is an implementation of"),
    "successor": Relation(r"successor (?:to|of)", "is the successor to"),
    "predecessor": Relation(r"(?:predecessor|forerunner) (?:to|of)", "came before"),
    "similar": Relation("similar to", "is similar to"),
    "equivalent": Relation("equivalent to", "is equivalent to"),
    "opposite": Relation("opposite of", "is the opposite of"),
    "written": Relation(r"(?:written|implemented) in", "is written in"),
    "defined": Relation("defined in", "is defined in"),
    "used by": Relation("used by", "is used by"),
    "used in": Relation("used in", "is used in"),
    "returned": Relation("returned by", "is returned by"),
    "replaced": Relation(r"(?:superseded|replaced) by", "was replaced by"),
    "influenced": Relation(r"(?:influenced|inspired) by", "was influenced by"),
    "developed at": Relation("developed at", "was developed at"),
    "made": Relation(r"(?:developed|designed|invented|written|produced) by", "was made by"),
    "runs": Relation(r"runs (?:on|under)", "runs on"),
    "instead": Relation(r"use(?= [^[]*\[#\d+\] instead)", "should be replaced with"),
}

_WORD = rf"(?!(?:{FUNCTION_WORDS})\b)[\w./+'-]+"
_LINK = rf" (?:the |an? )?(?P<label>{_WORD}(?: {_WORD}){{0,4}}(?:\(\))?) \[#(?P<target>\d+)\]"
_ALONE = (
    r"(?=\.?$|[.;] |, (?:which|but)\b| (?:\(|(?:that|which|with|for|in|if|when|but|instead)\b))"
)
"""What follows a link that is the whole object, and is not one of a list."""
_SAID = {name: re.compile(rf"\b(?i:{e.said})") for name, e in RELATIONS.items()}
_STATED = {name: re.compile(rf"{e.pattern}{_LINK}{_ALONE}") for name, e in _SAID.items()}
_ANY = re.compile(
    r"(?i)\b(?:" + "|".join(e.said.partition("(?=")[0] for e in RELATIONS.values()) + ") "
)
_DEFINING = re.compile(rf"(?:\([^()]*\) )*(?:(?:An?|The) (?:{_WORD},? ){{0,5}})?")
_OWN = re.compile(r"(?:\0(?:\(\))?|This \w+) (?:(?:is|was) (?:an? |the )?)?")
"""The start of a sentence about the entry itself. A null character stands for its title."""
_HEDGED = re.compile(r"\b(?:not|no|never|previously|formerly|in version)\b|n['’]t", re.I)  # noqa: RUF001


class Stated(NamedTuple):
    relation: str
    label: str
    target: int


def relations_of(title: str, entry: str) -> Iterator[Stated]:
    """Those that the entry states once, of its own subject, with one link as the object."""
    text = own_text(entry)
    near_links = " ".join(
        text[max(0, e.start() - NEAR_CHARS) : e.start()] for e in LINK.finditer(text)
    )
    if has_senses(text) or not _ANY.search(near_links):
        return
    lines = text.split("\n")
    is_callable = lines[0].endswith(")") and f"{title.rpartition('.')[2]}(" in lines[0]
    is_headed = len(lines) > 1 and not plain(lines[0]).endswith((".", ")."))
    definition = sentences(lines[is_headed])[:1]
    for name, pattern in _STATED.items():
        if len(_SAID[name].findall(text)) != 1:
            continue
        for sentence in sentences(text):
            if (found := pattern.search(sentence)) and not _HEDGED.search(sentence):
                before = plain(sentence[: found.start()])
                is_own = (
                    _OWN.fullmatch(before.replace(title, "\0", 1))
                    or (sentence in definition and _DEFINING.fullmatch(before))
                    or (name == "raises" and is_callable and _is_only_exception(text))
                    or (name == "instead" and re.match(r"Deprecated|$", before))
                )
                if is_own:
                    yield Stated(name, found["label"], int(found["target"]))


def could_state(relation: str, entry: str) -> bool:
    """Whether an entry has the words of a relation anywhere. If so, it is a rival answer."""
    return bool(_SAID[relation].search(entry))


def _is_only_exception(text: str) -> bool:
    return len(set(re.findall(r"\w+(?:Error|Exception|Warning)\b", text))) <= 1
