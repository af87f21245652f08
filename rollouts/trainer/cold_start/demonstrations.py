"""A conversation as a supervised example, with the tokens that a live episode would have."""

from collections.abc import Sequence

from jinja2 import TemplateError
from msgspec import Struct

from rollouts.base.errors import InputError
from rollouts.models.chat import ChatFormat
from rollouts.types.examples import Example
from rollouts.types.messages import Message
from rollouts.types.tasks import Exchange


class Demonstration(Struct, frozen=True):
    origin: str
    """Where the conversation came from, for error messages."""
    exchanges: Sequence[Exchange]
    system: str | None = None
    preface: str = ""
    may_be_cut: bool = False
    """Whether to truncate it to the model's context, because the user cannot shorten it."""
    segments: Sequence[Example] = ()
    """The token ids as sampled. They are used where text alone would lose the harness."""

    def examples(self, chat: ChatFormat, max_context: int | None = None) -> list[Example]:
        if self.segments:
            self._check_vocabulary(chat)
        try:
            examples = self.segments or [self._tokenized(chat)]
        except TemplateError as error:
            raise InputError(f"{self.origin}: the chat template refuses it: {error}") from error
        return [self._fitted(each, max_context) for each in examples]

    def _fitted(self, example: Example, max_context: int | None) -> Example:
        if self.may_be_cut and max_context and example.targets[0] < max_context:
            return example.within(max_context)
        if max_context and len(example.token_ids) > max_context:
            raise InputError(
                f"{self.origin}: has {len(example.token_ids):,} tokens, and the model reads "
                f"{max_context:,}. Shorten or remove it."
            )
        return example

    def _tokenized(self, chat: ChatFormat) -> Example:
        ids: list[int] = []
        targets: list[int] = []
        system = [] if self.system is None else [Message("system", self.system)]
        for exchange in self.exchanges:
            if ids:
                ids += chat.follow_up([Message("user", exchange.observation)], ids[-1])
            else:
                ids += chat.prompt([*system, Message("user", self.preface + exchange.observation)])
            turn = chat.encode_turn(exchange.action)
            targets += range(len(ids), len(ids) + len(turn))
            ids += turn
        return Example(token_ids=ids, targets=targets)

    def _check_vocabulary(self, chat: ChatFormat) -> None:
        example = self.segments[0]
        first = example.targets[0]
        turn = [example.token_ids[at] for n, at in enumerate(example.targets) if at == first + n]
        if chat.action(turn) != self.exchanges[0].action:
            raise InputError(
                f"{self.origin}: had a harness or an agent, so it is learned from its "
                "tokens, and this model has another vocabulary. Use a model with the same one."
            )
