"""Ends a turn at a string, on engines that know only tokens.

An engine is told to stop at every token that could complete one of the strings. The caller then
reads the text, and asks for more if none is there. So nothing past a string is sampled.
"""

from collections.abc import Callable, Sequence


class StopStrings:
    def __init__(
        self,
        strings: Sequence[str],
        token_texts: Sequence[str],
        decode: Callable[[Sequence[int]], str],
    ) -> None:
        self._strings, self._decode = strings, decode
        self._span = 1 + max((len(each.encode(errors="replace")) for each in strings), default=0)
        endings = tuple(each[start:] for each in strings for start in range(len(each)))
        if not all(map(str.isascii, strings)):
            endings += ("\ufffd",)  # a token that begins inside a character
        self.last_ids = frozenset(
            number
            for number, text in enumerate(token_texts)
            if text.startswith(endings) or any(each in text for each in strings)
        )
        """The tokens that may complete a string."""

    def end_in(self, before: Sequence[int], new: Sequence[int]) -> int | None:
        """How many of the `new` tokens of a turn complete a string, if any do."""
        for count, token in enumerate(new if self.last_ids else (), 1):
            if token in self.last_ids:
                text = self._decode(
                    [*before[-self._span :], *new[:count][-self._span :]][-self._span :]
                )
                if any(each in text for each in self._strings):
                    return count
        return None
