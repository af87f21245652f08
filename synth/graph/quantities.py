"""Extracts the comparable numbers that a text states about its subject."""

import re
from decimal import Decimal
from typing import NamedTuple

from synth.graph.phrases import ASIDES, SUBJECT

VERSION_ADDED = "version added"
VERSION_DEPRECATED = "version deprecated"
DEFAULT = "default value"
PARAMETERS = "parameters"
YEAR = "year"
IN_PROSE = (VERSION_ADDED, VERSION_DEPRECATED, DEFAULT, YEAR)

_NUMBER = r"(?P<number>(?:\d{1,3}(?:,\d{3})+|\d{1,15})(?:\.\d{1,9})?)"
_UNIT = r"(?: ?(?P<unit>[^\W\d_]{1,12}|%))?"
_VERSION = r"(?: version)?:? v?(?P<version>\d{1,4}(?:\.\d{1,4})+)"
_A_PART = r"\b(?i:parameters?|arguments?|options?|support|passing|using|calling|setting)\b"
_LABEL = r"(?!Version|Release)(?P<label>[A-Z][^\W\d]{2,20}(?: [^\W\d]+){0,2})"
_END = r"(?=\.?$|[.,;] | \()"
_PATTERNS = {
    VERSION_ADDED: rf"^(?:(?:New|Added|Introduced) in|(?:Available s|S)ince){_VERSION}\.?$",
    VERSION_DEPRECATED: rf"^Deprecated (?:since|in){_VERSION}(?!\.?\d|.*{_A_PART})",
    DEFAULT: rf"\b(?:[Tt]he default(?: value)? is|[Dd]efaults to) {_NUMBER}{_UNIT}{_END}",
    "": rf"^{_LABEL}(?::? \||:) {_NUMBER}{_UNIT}\.?$",
}
_COMPILED = {name: re.compile(pattern, re.MULTILINE) for name, pattern in _PATTERNS.items()}
_YEAR = r"(?:1[6-9]|20)\d\d"
_MADE = (
    "(?i:developed|designed|invented|written|created|produced|built|introduced|released|launched"
    "|published|founded)"
)
_DATED = re.compile(
    rf"(?:{SUBJECT}|[^.]+\. (?:It was (?:first |originally )?|(?:First |Originally )?(?=[A-Z])))"
    rf"(?P<said>{_MADE}(?: (?:by|at|for)(?: (?:the|and|of|at|for|[A-Z&][^ ]*))+?)?,? "
    rf"in (?:[A-Z][a-z]+ )?(?P<year>{_YEAR}))(?=[.,;]? |\.?$)(?! (?:and|or|to) \d)"
)
_SIGNATURE = re.compile(r"[\w.*: ]*\w\((?P<list>[^\n]*)\)(?: ?(?:→|->) [^\n]+)?$", re.MULTILINE)


class Quantity(NamedTuple):
    attribute: str
    unit: str
    value: tuple[Decimal, ...]
    """One number, or the parts of a version."""
    text: str

    @property
    def written(self) -> str:
        return f"{'.'.join(map(str, self.value))} {self.unit}".strip()


def quantities(text: str) -> list[Quantity]:
    """An attribute that is stated twice is left out, since it is unclear which is meant."""
    found: dict[str, list[Quantity]] = {}
    signature = _SIGNATURE.match(text)
    for name, pattern in _COMPILED.items():
        if name == DEFAULT and signature:  # the default would be a parameter's, not the subject's
            continue
        for match in pattern.finditer(text):
            parts = match.groupdict()
            numbers = parts["version"].split(".") if "version" in parts else [parts["number"]]
            value = tuple(Decimal(each.replace(",", "")) for each in numbers)
            attribute = name or parts["label"].lower()
            quantity = Quantity(attribute, parts.get("unit") or "", value, match[0])
            found.setdefault(attribute, []).append(quantity)
    if signature and not _SIGNATURE.match(text, signature.end() + 1):
        found[PARAMETERS] = _parameters(signature)
    if YEAR not in found:
        found[YEAR] = _year(text)
    return [each[0] for each in found.values() if len(each) == 1]


def _year(text: str) -> list[Quantity]:
    """The year in which a definition says that its subject was made, if it has no earlier one."""
    opening = ASIDES.sub("", text.partition("\n")[0])
    years = re.findall(rf"\b{_YEAR}\b", opening)
    if not (years and (found := _DATED.match(opening)) and found["year"] == min(years)):
        return []
    return [Quantity(YEAR, "", (Decimal(found["year"]),), found["said"])]


def _parameters(signature: re.Match[str]) -> list[Quantity]:
    """Count a signature's parameters. Empty if it is variadic or its commas are ambiguous."""
    name = re.findall(r"\w+(?=\()", signature[0])[0]
    if not signature["list"] and re.search(rf"\b{name} ?\([^)]", signature.string):
        return []  # a heading's "f()" only says that f is a function
    listed = re.sub(r"'[^']*'|\"[^\"]*\"", "x", signature["list"])
    if re.search(r"[][(){}<>…]|\.\.\.|(?:^|, )\*\*?\w", listed):
        return []
    count = sum(each.strip() not in ("", "*", "/", "void") for each in listed.split(","))
    return [Quantity(PARAMETERS, "", (Decimal(count),), signature[0])]
