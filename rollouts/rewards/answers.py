"""Parses an answer as a number, a multiple-choice letter or words, and compares such answers.

A reply here is what the model said outside its reasoning.
"""

import re
from fractions import Fraction
from typing import NamedTuple

from rollouts.rewards.statements import MAX_CHARS, last_box, last_statement

_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,99}|(?=\.\d))"
    r"(?:\.\d{1,99})?(?:[eE][-+]?\d{1,3}\b)?(?:/[1-9]\d{0,99})?"
)
_POWER_OF_TEN = re.compile(
    r"(?<=\d) ?(?:\\times|\\cdot|[x*\u00d7\u00b7]) ?10\^"
    r"(?:[{(] ?([-+]?\d{1,3}) ?[})]|([-+]?\d{1,3}))"
)
_SHORT_UNIT = r"(?:[kcm]?m|[km]?g|m?[lL]|ft|in|lb|oz|hr|h|s)"
_WITH_UNIT = re.compile(
    rf"(.*[\d}})$*]) +\(?((?:[a-z]{{3}}[a-z -]*|{_SHORT_UNIT})(?:/[a-z]+)?)\)?", re.DOTALL
)
_NO_UNIT = re.compile(
    r"(?i)\b(hundred|thousand|\w+illion|dozen|squared|cubed|factorial|or|not|and|plus|minus|times"
    r"|half|halves|third|fourth|quarter|fifth|tenth|pi|sqrt|sin|cos|tan|log|more|less|than)s?\b"
)
_NOT_MATHS = re.compile(
    r"(?!sqrt|sin|cos|tan|log)\b[^\W\d_]{3}|^\d+([-/.:])\d+\1\d+|^([A-Z][a-z]?\d*){2,}$|\+$"
)
_STYLE = re.compile(r"\\(?:text\w*|math(?:bf|rm|it|sf)|mbox|boldsymbol)\s*\{([^{}]*)\}")
_CHOICE = re.compile(r"(?:(?i:option|choice) )?\(?([A-J])(?:\)?\.?$|[).:] *(.*))", re.DOTALL)
_GSM8K_ANSWER = re.compile(r"#### ?([^\n#]+)\s*\Z")


class Quantity(NamedTuple):
    value: str
    unit: str = ""

    def may_equal(self, other: "Quantity") -> bool:
        """Whether the units agree: one is missing, or their first words match or abbreviate."""
        if not (self.unit and other.unit):
            return True
        short, long = sorted((e.unit.split()[0].lower() for e in (self, other)), key=len)
        letters = iter(long)
        is_abbreviation = len(long) > 2 and short[0] == long[0] and all(e in letters for e in short)
        return short == long or is_abbreviation


def reference_answer(solution: str) -> str:
    """Extracts the answer after "#### " (GSM8K) or in a box (MATH), or else returns the text."""
    if marked := _GSM8K_ANSWER.search(solution[-MAX_CHARS:]):
        gold = marked[1].strip()
        return gold.replace(",", "") if _NUMBER.fullmatch(gold) else gold
    box = last_box(solution)
    return (box and box.text) or solution.strip()


def final_answer(reply: str) -> str:
    """Returns the last answer that the reply states, or else the whole reply."""
    statement = last_statement(reply)
    return statement.text if statement else reply.strip()


def looks_like_maths(gold: str) -> bool:
    """Whether `gold` is maths. Words, dates, versions and chemical formulas would be misread."""
    value = quantity(gold).value
    if "\\" in gold or number_in(value) is not None:
        return True
    return bool(re.search(r"[\d^=+/]| - ", gold)) and not _NOT_MATHS.search(gold)


def strip_markup(answer: str) -> str:
    """Strips emphasis, a full stop and maths delimiters from around an answer."""
    answer = answer[:MAX_CHARS].replace("\u2212", "-")
    for _ in range(3):
        answer = answer.strip("*_ \n").removesuffix(".").strip("* \n")
        if inner := re.fullmatch(r"(?s)\$+([^$]*)\$+|\\\((.*)\\\)|\\\[(.*)\\\]", answer):
            answer = "".join(filter(None, inner.groups()))
    return answer


def quantity(answer: str) -> Quantity:
    """Splits an answer into its value and its unit, if it has one."""
    answer = strip_markup(answer)
    found = _WITH_UNIT.fullmatch(_STYLE.sub(r" \1", answer).replace("\\ ", " "))
    if found and not _NO_UNIT.search(found[2]):
        value = strip_markup(found[1])
        if number_in(value) is not None or len(found[2]) > 2:  # "2 + 3 m" has a variable
            return Quantity(value, found[2])
    return Quantity(answer)


def number_in(text: str) -> Fraction | None:
    """Returns the number if the text is exactly one number, and otherwise None."""
    text = _plain_numbers(text).strip().lstrip("$")
    if not (text.strip("-$") and _NUMBER.fullmatch(text)):
        return None
    above, _, below = re.sub("[$,]", "", text).partition("/")
    return Fraction(above) / int(below or 1)


def is_sentence(answer: str) -> bool:
    return bool(re.search(r"(?<![\\\w{])[^\W\d_]{3,} ", _STYLE.sub("", answer)))


def is_exact(reply: str, gold: str) -> bool:
    """Whether the reply's answer matches `gold`, ignoring case, spacing, quotes and a full stop.

    A multiple-choice letter may be followed by the text of its option.
    """
    answer = final_answer(reply)
    if (choice := _choice(gold)) and len(_unstyled(gold)) <= 3 and _choice(answer):
        return _choice(answer) == choice

    def plain(text: str) -> str:
        text = " ".join(_unstyled(text).casefold().split())
        return re.sub(r"^\((\w)\)$", r"\1", text.strip("\"'`*$ ").rstrip(".") or text)

    return plain(gold) in (plain(answer), plain(reply))


def is_same_number(reply: str, gold: str) -> bool:
    """Compares `gold` with the only number in the stated answer, or else with the reply's last."""
    statement = last_statement(reply)
    given, wanted = quantity(statement.text if statement else reply[-MAX_CHARS:]), quantity(gold)
    if statement and not is_sentence(given.value):
        numbers = [re.sub(r"^[A-Za-z] ?= ?|\\?%$|\^\{?\\circ\}?$", "", given.value)]
    else:
        numbers = [e for e in _NUMBER.findall(_plain_numbers(given.value)) if e.strip("-$")]
    if not numbers or (statement and len(numbers) > 1):
        return False
    return number_in(numbers[-1]) == number_in(wanted.value) and given.may_equal(wanted)


def _plain_numbers(text: str) -> str:
    text = re.sub(r"\{,\}|,\\!", ",", text).replace("\\$", "$").replace("\u2212", "-")
    text = re.sub(r"(?<![\d}])(?<!\d )\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    return _POWER_OF_TEN.sub(lambda power: f"e{power[1] or power[2]}", text)


def _unstyled(text: str) -> str:
    if len(text) > MAX_CHARS:
        return text
    return strip_markup(_STYLE.sub(r"\1", strip_markup(text)).replace("\\ ", " ")) or text


def _choice(answer: str) -> str | None:
    """Returns a multiple-choice answer's letter, or None if it names none or several."""
    found = _CHOICE.fullmatch(_unstyled(answer).replace("*", ""))
    names_another = found and re.search(r"(?:\W|^)[A-J]\)|\b(?:or|and) \(?[A-J]\b", found[2] or "")
    return found[1] if found and not names_another else None
