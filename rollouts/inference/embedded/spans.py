"""The input of one forward pass: a span of new tokens for each sequence."""

from collections.abc import Sequence
from typing import NamedTuple


class TokenSpan(NamedTuple):
    """The next tokens of one sequence. The pool has room for their KV, and holds all before it."""

    tokens: Sequence[int]
    """A negative one, `~row`, stands for the token in that row of the last step's samples."""
    start: int
    blocks: Sequence[int]
    state: Sequence[int]
    wants_logits: bool = True

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)
