"""The tokens that the model reads, and how they are rewritten when they grow too long.

The context is built from pieces alone, so stored pieces restore it exactly. A rewritten context is
a new segment. It is spliced from the old segment's token ids, so nothing is tokenized twice.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

from rollouts.config.schema import HarnessConfig, SamplingConfig
from rollouts.models.chat import ChatFormat
from rollouts.types.actions import Action
from rollouts.types.messages import Message
from rollouts.types.pieces import (
    Branched,
    Piece,
    Prompted,
    Rewritten,
    Sampled,
    Stepped,
    SummaryAsked,
)

SUMMARY_REQUEST = "Your context is full. Write down what you have learned, and what is left to do."
AFTER_SUMMARY = "Those are your notes. Go on with the task."
MAX_CONTEXTS = 32
"""By default, all of a trajectory's segments together fill at most this many contexts."""


@dataclass
class Usage:
    """What all the branches of an attempt have used."""

    tokens: int = 0
    sampled_tokens: int = 0
    lost_tokens: int = 0
    """Of a lost agent's turns that its successor has not asked for. No limit counts them."""
    lost_sampled_tokens: int = 0


class TokenContext:
    """One branch."""

    def __init__(
        self,
        chat: ChatFormat,
        sampling: SamplingConfig,
        harness: HarnessConfig,
        limit: int,
        usage: Usage,
    ) -> None:
        self._chat, self._sampling, self._harness, self._limit = chat, sampling, harness, limit
        self._usage, self._has_ended = usage, False
        self.stops = chat.stop_strings(sampling.stops)
        self.ids = array("i")  # an array is fast to copy for each request
        self.branch = self.segment = self.turns = 0
        self.turn_start = self.turn_end = 0
        self.asked: SummaryAsked | None = None
        """The request for a summary, while the current turn is that summary."""
        self._prompt_tokens = self._version = 0
        self._sampled_until = 0  # where the previous turn ended, if it is in this segment
        self._turn_starts: list[int] = []
        self._env_limit: int | None = None

    @property
    def has_open_turn(self) -> bool:
        """Whether it has sampled tokens that no step has followed yet."""
        return len(self.ids) > self.turn_start

    @property
    def is_turn_over(self) -> bool:
        return self.has_open_turn and (
            self._has_ended or self.ids[-1] in self._chat.stop_ids or self.room <= 0
        )

    @property
    def room(self) -> int:
        """The tokens that this turn may still have. Its first is never refused."""
        return max(min(self.turn_end - len(self.ids), self.tokens_left), not self.has_open_turn)

    @property
    def stop_ids(self) -> frozenset[int]:
        may_stop = self.stops.last_ids and not self.asked
        return self._chat.stop_ids | self.stops.last_ids if may_stop else self._chat.stop_ids

    def accept(self, ids: Sequence[int], has_stopped: bool) -> tuple[int, bool]:
        """How many of these sampled tokens belong to the turn, and whether they end it.

        Other branches may have used the budget meanwhile, and the engine may have stopped at a
        token that turns out to complete no stop string.
        """
        ids, room = ids[: self.room], self.room
        if self.stops.last_ids and ids and not self.asked:
            if count := self.stops.end_in(self.ids[self.turn_start :], ids):
                return count, True
            has_stopped &= ids[-1] in self._chat.stop_ids or ids[-1] not in self.stops.last_ids
        return len(ids), has_stopped or len(ids) == room

    def action(self, text: str | None = None) -> Action:
        ids = self.ids[self.turn_start :]
        text = self._chat.action(ids) if text is None else text
        is_cut = ids[-1] not in self._chat.stop_ids and not self.stops.end_in(ids[:-1], ids[-1:])
        is_thinking = self._chat.is_thinking(self.ids, self.turn_start)
        read = self.ids[self._sampled_until : self.turn_start] if self._sampled_until else ()
        is_last = self.tokens_left <= 0 or self.turns + 1 >= (self._sampling.max_turns or inf)
        is_last |= len(self.ids) >= self._limit and self._harness.context == "keep"
        return Action(text, ids, self.turn_start, is_cut, self._version, is_thinking, read, is_last)

    @property
    def tokens_left(self) -> int:
        """Tokens left to sample. Without `max_tokens`, the budget is `MAX_CONTEXTS` contexts."""
        usage = self._usage
        if self._sampling.max_tokens:
            return self._sampling.max_tokens - usage.sampled_tokens + usage.lost_sampled_tokens
        return MAX_CONTEXTS * self._limit - usage.tokens + usage.lost_tokens

    def apply(self, piece: Piece) -> None:
        if isinstance(piece, Rewritten):
            self.ids, self._turn_starts = array("i"), []
            self.segment, self._sampled_until = self.segment + 1, 0
        elif isinstance(piece, Stepped):
            self.turns, self._sampled_until = self.turns + 1, len(self.ids)
        self.ids.extend(piece.token_ids)
        self._usage.tokens += len(piece.token_ids)
        self._has_ended = isinstance(piece, Sampled) and piece.ends_turn
        if isinstance(piece, Sampled):
            self._usage.sampled_tokens += len(piece.token_ids)
            self._version = piece.version
            return
        if isinstance(piece, Prompted | Branched):
            self._prompt_tokens, self.branch = len(self.ids), piece.branch
        if isinstance(piece, Prompted | Branched | Stepped):
            self._env_limit = piece.max_turn_tokens
        self.asked = piece if isinstance(piece, SummaryAsked) else None
        tokens = self.asked.max_turn_tokens if self.asked else self._turn_tokens(self._env_limit)
        self.turn_start = len(self.ids)
        # At least one token: a resumed run may have limits that this context has passed.
        self.turn_end = max(self.turn_start + 1, min(self.turn_start + tokens, self._limit))
        if piece.token_ids and not self.asked:
            self._turn_starts.append(self.turn_start)

    def make_room(self, shown: Sequence[int]) -> Rewritten | SummaryAsked | None:
        """Returns the rewrite or summary request that makes room for `shown`, if one is needed."""
        harness, window = self._harness, min(self._harness.max_context or self._limit, self._limit)
        is_compacting = harness.context == "compact"
        spare = min(self._sampling.max_turn_tokens or window, window // 4)
        if is_compacting:
            spare += self._request_tokens + min(harness.summary_tokens, window // 4)
        is_alone = self.turn_start == self._prompt_tokens
        if harness.context == "keep" or is_alone or len(self.ids) + len(shown) + spare <= window:
            return None
        if is_compacting and (asked := self._ask_for_summary(shown, window)):
            return asked
        budget = (window - self._prompt_tokens) // 2 - len(shown)
        kept = (each for each in self._turn_starts if len(self.ids) - each <= budget)
        start = next(kept, self.turn_start)
        return Rewritten((*self.ids[: self._prompt_tokens], *self.ids[start:], *shown), self.branch)

    def compacted(self) -> Rewritten:
        """Returns a new context of the prompt, the summary, and the last turn with its result."""
        assert self.asked
        ids, asked_at = self.ids, self.turn_start - len(self.asked.token_ids)
        bridge = self._chat.follow_up([Message("user", AFTER_SUMMARY)], ids[-1])
        last_turn = (*ids[self._turn_starts[-1] : asked_at], *self.asked.held_ids)
        return Rewritten(
            (*ids[: self._prompt_tokens], *ids[self.turn_start :], *bridge, *last_turn), self.branch
        )

    @cached_property
    def _request_tokens(self) -> int:
        return len(self._chat.follow_up([Message("user", SUMMARY_REQUEST)], -1))

    def _ask_for_summary(self, shown: Sequence[int], window: int) -> SummaryAsked | None:
        """Returns None if no summary fits. The request is longer than `AFTER_SUMMARY`."""
        request = self._chat.follow_up([Message("user", SUMMARY_REQUEST)], self.ids[-1])
        kept = self._prompt_tokens + len(self.ids) - self.turn_start + len(shown)
        tokens = min(
            self._harness.summary_tokens,
            window // 4,
            self._limit - max(len(self.ids), kept + 2) - len(request),
            self.tokens_left // 2,
        )
        return (
            SummaryAsked(tuple(request), tokens, tuple(shown), self.branch) if tokens > 0 else None
        )

    def _turn_tokens(self, env_limit: int | None) -> int:
        limits = filter(None, (env_limit, self._sampling.max_turn_tokens))
        return min([*limits, self.tokens_left])
