"""Finds the final answer in a reply or a worked solution, and compares plain ones.

Only the last answer counts, so a list of guesses earns nothing. All of it takes linear time.
"""

import re
from fractions import Fraction

_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,99}|(?=\.\d))"
    r"(?:\.\d{1,99})?(?:e[-+]?\d{1,2}\b)?(?:/[1-9]\d{0,99})?"
)
_STATED = re.compile(r"\b(?i:answer)\b[*_ ]{0,3}(?:is\b:?|:)[*_\s]{0,9}(.+?)(?:\. [A-Z].*)?$", re.M)
_HASHED = re.compile(r"#### ?([^\n#]+)\s*\Z")
_COUNTED = re.compile(rf"({_NUMBER.pattern})[* ]+[A-Za-z]{{3}}[A-Za-z ]*")
_ARITHMETIC = re.compile(r"(?i)\b(hundred|thousand|\w+illion|dozen|squared|cubed|or|not)s?\b")
_NOT_MATHS = re.compile(
    r"(?!sqrt|sin|cos|tan|log)\b[^\W\d_]{3}|^\d+([-/.:])\d+\1\d+|^([A-Z][a-z]?\d*){2,}$|\+$"
)
_TAIL_CHARS = 2000


def reference_answer(solution: str) -> str:
    """GSM8K's follows "#### ", and MATH's is in a box. Any other text is itself the answer."""
    if marked := _HASHED.search(solution[-_TAIL_CHARS:]):
        gold = marked[1].strip()
        return gold.replace(",", "") if _NUMBER.fullmatch(gold) else gold
    return last_boxed(solution) or solution.strip()


def marked_answer(reply: str) -> str | None:
    """The last one in <answer> tags, or after a closing "#### ", or else in the last box."""
    reply = after_reasoning(reply)
    if "<answer>" in reply:
        marked = reply.rpartition("<answer>")[2].partition("</answer>")[0]
    elif hashed := _HASHED.search(reply[-_TAIL_CHARS:]):
        marked = hashed[1]
    else:
        return last_boxed(reply)
    return last_boxed(marked) or marked.strip()


def final_answer(reply: str) -> str:
    """The marked one, or the sentence's rest after "answer is", or else the whole reply."""
    if (marked := marked_answer(reply)) is not None:
        return marked
    reply = after_reasoning(reply)
    return str([reply, *_STATED.findall(reply[-_TAIL_CHARS:])][-1]).strip()


def after_reasoning(reply: str) -> str:
    """Reasoning that was cut off holds no answer."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def looks_like_maths(gold: str) -> bool:
    """And not like words, a date, a version or a chemical formula, which maths would misread."""
    if "\\" in gold or number_in(gold) is not None:
        return True
    return bool(re.search(r"[\d^=+/]| - ", gold)) and not _NOT_MATHS.search(gold)


def without_prose(answer: str) -> str:
    """With no emphasis and no full stop, and a number without the words for what it counts."""
    answer = answer.strip("*$ \n").removesuffix(".").strip("*$ ")
    counted = _COUNTED.fullmatch(answer[:_TAIL_CHARS])
    return counted[1] if counted and not _ARITHMETIC.search(answer) else answer


def last_boxed(text: str) -> str | None:
    start = max(text.rfind("\\boxed"), text.rfind("\\fbox"))
    if start < 0 or not (opened := re.compile(r"\\\w+\s*(\{)?").match(text, start)):
        return None
    if not opened[1]:  # as in "\boxed 2$"
        return re.split(r"[$\s]", text[opened.end() :], maxsplit=1)[0] or None
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, opened.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[opened.end() : brace.start()].strip()
    return None


def number_in(text: str) -> Fraction | None:
    """If it is one number and nothing else."""
    text = text.strip().lstrip("$")
    if not (text and _NUMBER.fullmatch(text)):
        return None
    above, _, below = re.sub("[$,]", "", text).partition("/")
    return Fraction(above) / int(below or 1)


def is_exact(reply: str, gold: str) -> bool:
    """Letter case, spacing, and the quotes or full stop around it make no difference."""

    def plain(text: str) -> str:
        text = re.sub(r"^\\text\w*\{(.*)\}$", r"\1", " ".join(text.casefold().split()))
        text = text.rstrip(".").strip("\"'`*$ ").rstrip(".") or text
        return re.sub(r"^\((\w)\)$", r"\1", text)

    return plain(gold) in (plain(final_answer(reply)), plain(reply))


def is_same_number(reply: str, gold: str) -> bool:
    """A marked answer must hold one number. In an unmarked one, the last number counts."""
    text = final_answer(reply)[-_TAIL_CHARS:].replace("{,}", ",").replace("\u2212", "-")
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace(",\\!", ","))
    numbers = [each for each in _NUMBER.findall(text) if each.strip("-$")]
    if not numbers or (len(numbers) > 1 and marked_answer(reply) is not None):
        return False
    return number_in(numbers[-1]) == number_in(gold)
