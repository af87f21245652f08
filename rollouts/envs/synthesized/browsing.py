"""The built-in environment of questions about a site: search, read, and answer once."""

import asyncio
import re
from decimal import Decimal

from rollouts.envs.synthesized.library import Library, link, normal, passages_with
from rollouts.types.synthesized import SynthesizedRow
from rollouts.types.tasks import EnvHistory, Step

RESULTS = 5
SCREEN_CHARS = 1000
MORE = '(There is more: reply "more".)'

TOOLS = """\
Reply with one command:
search <words>
open <number>, for a link such as [#12]
find <words>, for the passages of the open entry that have them
more, for the rest of the open entry
answer <answer>, once. Name an entry by its title, and part a list with commas."""

_COMMAND = re.compile(r"^[ \t`*>]*(search|open|find|more|answer)\b:?[ \t]*(.*)", re.I | re.M)


class BrowsingEnv:
    def __init__(self, row: SynthesizedRow, library: Library) -> None:
        self._row, self._library = row, library
        self._text, self._shown, self._turns = "", 0, 0

    async def reset(self, seed: int) -> Step:
        self._text, self._shown, self._turns = "", 0, 0
        return Step(f"{self._row.prompt}\n\n{TOOLS}", 0.0)

    async def resume(self, past: EnvHistory) -> None:
        await self.reset(past.seed)
        for action in past.replies:
            await self.step(action)

    async def step(self, action: str) -> Step:
        self._turns += 1
        command = _COMMAND.search(action)
        name, argument = (command[1].lower(), command[2].strip()) if command else ("", "")
        if name == "answer":
            return Step("", float(is_right(argument, self._row)), terminated=True)
        tools = {"search": self._search, "open": self._open, "find": self._find}
        observation = tools[name](argument) if name in tools else self._more() if name else TOOLS
        await asyncio.sleep(0)  # so that a long replay holds up no other episode
        return Step(observation, 0.0, truncated=self._turns >= self._row.max_turns)

    async def close(self) -> None:
        """This environment holds no resources."""

    def _search(self, query: str) -> str:
        return results(self._library, self._library.search(query, RESULTS)) or "Nothing found."

    def _open(self, argument: str) -> str:
        entries, given = self._library.entries, re.search(r"(?:^|#)(\d{1,9})\b\]?`*$", argument)
        number = int(given[1]) if given else self._library.titled(argument)
        if number is None or number >= len(entries):
            return "There is no such entry."
        self._text, self._shown = entries[number].text, 0
        return f"{link(entries[number].title, number)}\n{self._more()}"

    def _find(self, argument: str) -> str:
        phrase = argument.strip("\"'`“” ")
        found = passages_with(phrase, self._text) if phrase else []
        return "\n".join(found[:RESULTS])[: 2 * SCREEN_CHARS] or "The open entry does not say that."

    def _more(self) -> str:
        text, start = self._text, self._shown
        if start >= len(text):
            return "There is no more."
        if len(text) - start <= SCREEN_CHARS:
            self._shown = len(text)
            return text[start:]
        # Cut at a line's end if possible, and never between a link's label and its number.
        screen = text[start : start + SCREEN_CHARS]
        cut = re.match(r"(?s).+\n", screen) or re.match(r".+ (?=[^[])", screen)
        self._shown += cut.end() if cut else SCREEN_CHARS
        return f"{text[start : self._shown].rstrip()}\n{MORE}"


def results(library: Library, numbers: list[int]) -> str:
    entries = ((number, library.entries[number]) for number in numbers)
    return "\n".join(f"{link(each.title, n)} {each.summary}".rstrip() for n, each in entries)


def is_right(given: str, row: SynthesizedRow) -> bool:
    """The whole reply must match the answer, so a list of guesses earns nothing."""
    if row.form.startswith("total"):
        number = re.fullmatch(r"(\d{1,3}(?:,\d{3})+|\d+)(\.\d+)?(?: ?[^\W\d]+| ?%)?", normal(given))
        value = number and Decimal(number[1].replace(",", "") + (number[2] or ""))
        return value == Decimal(row.answer)
    if row.form.startswith("order"):
        return list(map(normal, given.split(","))) == list(map(normal, row.answer.split(",")))
    if row.form == "checked":
        return is_one_of(given, row.answer, *row.aliases)
    names = (row.answer, *row.aliases)
    if re.fullmatch(r"-[a-z]", normal(given)):  # the option -f is not -F
        return any(each in given for each in names)
    return normal(given) in map(normal, names)


def is_one_of(given: str, *phrases: str) -> bool:
    return _phrase_key(given) in map(_phrase_key, phrases)


def _phrase_key(phrase: str) -> str:
    """A phrase may come with its article or without, and a whole number with ".0" or commas."""
    bare = re.sub(r"^(?:an?|the) ", "", normal(phrase))
    return re.sub(r"^(\d+)\.0+$", r"\1", re.sub(r"(?<=\d),(?=\d{3}\b)", "", bare))
