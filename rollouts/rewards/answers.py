"""Finds the final answer in a reply or a worked solution, and compares plain ones.

Only the last answer counts, so a list of guesses earns nothing. All of it takes linear time.
"""

import re
from fractions import Fraction

_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,99}|(?=\.\d))"
    r"(?:\.\d{1,99})?(?:e[-+]?\d{1,2}\b)?(?:/[1-9]\d{0,99})?"
)
_STATED = re.compile(r"(?i)\banswer\b[*_ ]{0,3}(?:is\b:?|:)[*_\s]{0,9}(.+)")
_TAIL_CHARS = 2000


def reference_answer(solution: str) -> str:
    """GSM8K's follows "#### ", and MATH's is in a box. Any other text is itself the answer."""
    if marked := re.search(r"#### ?([^\n#]+)\s*\Z", solution[-_TAIL_CHARS:]):
        gold = marked[1].strip()
        return gold.replace(",", "") if _NUMBER.fullmatch(gold) else gold
    return last_boxed(solution) or solution.strip()


def marked_answer(reply: str) -> str | None:
    """The last one in <answer> tags, in a box or after "#### ", outside the model's reasoning."""
    reply = after_reasoning(reply)
    if "<answer>" in reply:
        reply = reply.rpartition("<answer>")[2].partition("</answer>")[0]
        return last_boxed(reply) or reply.strip()
    hashed = re.search(r"#### ?([^\n#]+)\s*\Z", reply[-_TAIL_CHARS:])
    return last_boxed(reply) or (hashed[1].strip() if hashed else None)


def final_answer(reply: str) -> str:
    """The marked one, or what follows "answer is", or else the whole reply."""
    if (marked := marked_answer(reply)) is not None:
        return marked
    reply = after_reasoning(reply)
    return str([reply, *_STATED.findall(reply[-_TAIL_CHARS:])][-1]).strip()


def after_reasoning(reply: str) -> str:
    return reply.rpartition("</think>")[2]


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
        return text.rstrip(".").strip("\"'`*$ ").rstrip(".") or text

    return plain(gold) in (plain(final_answer(reply)), plain(reply))


def is_same_number(reply: str, gold: str) -> bool:
    """A marked answer must hold one number. In an unmarked one, the last number counts."""
    text = final_answer(reply)[-_TAIL_CHARS:].replace("{,}", ",").replace("\u2212", "-")
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace(",\\!", ","))
    numbers = [each for each in _NUMBER.findall(text) if each.strip("-$")]
    if not numbers or (len(numbers) > 1 and marked_answer(reply) is not None):
        return False
    return number_in(numbers[-1]) == number_in(gold)
