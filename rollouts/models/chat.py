"""Turns messages into token ids, in the model's chat format, one turn at a time.

Earlier turns are never rendered or tokenized again, so a template that rewrites them, or text
that does not round-trip, cannot change what was sampled. A message is always text: where it
spells a control token, it gets ordinary tokens.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import cache, lru_cache
from itertools import accumulate, count
from typing import Any

from jinja2 import TemplateError

from rollouts.base.errors import InputError
from rollouts.models.stop_strings import StopStrings
from rollouts.types.messages import Call, Message
from rollouts.types.reasoning import CLOSING, OPENING, ends_in_reasoning

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '' }}{{ '\n' }}"
    "{% endfor %}Assistant:"
)
_ACTION = "ROLLOVERACTION"
_HIDDEN = "ROLLOVERHIDDEN"
_CALL_IDS = ("functions.{name}:{number}", "call{number:05}")
"""Call id patterns. Kimi's template reads the name from the id; Mistral's wants 9 alphanumerics."""
_HELLO = Message("user", "Hello")
_HEADER_TOKENS = 24
"""Enough tokens to cover the tag that opens reasoning, even at one token per byte."""
_PIECE_CHARS = 2**16


class ChatFormat:
    def __init__(self, tokenizer: Any, end_ids: Iterable[int] = ()) -> None:
        """`end_ids` are those that the model's generation config ends a reply with."""
        self._tokenizer = tokenizer
        self._options: Mapping[str, object] = {}
        self._token_texts = cache(self._decode_vocabulary)
        self.stop_strings = lru_cache(maxsize=64)(self._stop_strings)
        added = tokenizer.added_tokens_decoder
        control = {number: token.content for number, token in added.items() if token.special}
        self._control_text = re.compile("|".join(map(re.escape, [*control.values(), _HIDDEN])))
        closing = self._after_action([_HELLO])[0]
        self.end_id: int | None = closing if closing in control else tokenizer.eos_token_id
        ends = {self.end_id, tokenizer.eos_token_id} & control.keys()
        self.stop_ids = frozenset({*ends, *end_ids})
        # A template writes any BOS itself. Without one, the tokenizer says whether there is one.
        plain, marked = self._encode("a"), tokenizer.encode("a")
        self._lead: list[int] = [] if tokenizer.chat_template else marked[: marked.index(plain[0])]

    def with_options(self, options: Mapping[str, object]) -> "ChatFormat":
        """A copy that passes `options` to the chat template as variables."""
        other = copy(self)
        other._options = options
        return other

    def prompt(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> list[int]:
        """Tokenize a whole conversation, ending with the generation prompt."""
        hidden: list[str] = []
        try:
            return self._lead + self._reveal(self.render(messages, tools, hidden), hidden)
        except TemplateError:
            if [each.role for each in messages[:2]] != ["system", "user"]:
                raise
        system, user, *rest = messages  # for a template that has no system role
        return self.prompt([Message("user", f"{system.content}\n\n{user.content}"), *rest], tools)

    def follow_up(
        self,
        messages: Sequence[Message],
        last_sampled: int,
        calls: Sequence[Call] = (),
        first_call: int = 0,
    ) -> list[int]:
        """Tokens that end the model's turn (which made `calls`), add `messages`, and prompt it."""
        try:
            ids = self._after_action(messages, calls, first_call)
        except TemplateError:  # Llama's template allows one call per turn, but many results
            ids = self._after_action(messages, calls[:1], first_call)
        if calls:  # skip the template's own rendering of the calls
            ids = ids[next((n for n, each in enumerate(ids) if each in self.stop_ids), 0) :]
        closed = last_sampled in self.stop_ids and ids[0] == last_sampled
        return ids[1:] if closed else ids

    def action(self, sampled: Sequence[int]) -> str:
        """A turn's text, without its end token."""
        body = sampled[:-1] if sampled[-1] in self.stop_ids else sampled
        return self.text(body)

    def text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def plain_text(self, ids: Sequence[int]) -> str:
        """Decode `ids` without special tokens."""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(list(ids), **options))

    def is_thinking(self, ids: Sequence[int], turn_start: int) -> bool:
        """Whether the template has opened reasoning for the turn that starts there."""
        return ends_in_reasoning(self.text(ids[max(0, turn_start - _HEADER_TOKENS) : turn_start]))

    def thinking_tokens(self, ids: Sequence[int], text: str, is_thinking: bool) -> int:
        """How many of a turn's tokens are reasoning, with its tags. `text` is theirs."""
        if not (is_thinking or OPENING.search(text) or CLOSING.search(text)):
            return 0
        closed = max((each.end() for each in CLOSING.finditer(text)), default=0)
        if not closed or OPENING.search(text, closed):
            return len(ids)
        return bisect_left(range(len(ids)), closed, key=lambda count: len(self.text(ids[:count])))

    def overflows(self, messages: Sequence[Message], max_tokens: int) -> bool:
        """Whether the messages surely exceed `max_tokens`. Stops early, as tokenizing is slow."""
        texts = [each.content for each in messages if len(each.content) > _PIECE_CHARS]
        pieces = (e[at : at + _PIECE_CHARS] for e in texts for at in range(0, len(e), _PIECE_CHARS))
        counts = accumulate(0.95 * len(self._encode(each, True)) for each in pieces)
        return any(each > max_tokens for each in counts)

    def until_end(self, text: str) -> str:
        """Cut `text` before the first token that would end a turn."""
        ends = [re.escape(self._tokenizer.decode([each])) for each in self.stop_ids]
        return re.split("|".join(ends) or "(?!)", text, maxsplit=1)[0]

    def encode_turn(self, action: str) -> list[int]:
        """The tokens that a model would sample for a whole turn with this text."""
        ids = self._encode(action, split_special_tokens=True)
        return ids if self.end_id is None else [*ids, self.end_id]

    def as_sampled(self, text: str, is_cut: bool) -> list[int]:
        """Like `encode_turn`, but control tokens stay special, and a cut turn has no end token."""
        ids = self._encode(text)
        return ids if is_cut or self.end_id is None else [*ids, self.end_id]

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] = (),
        hidden: list[str] | None = None,
        first_call: int = 0,
    ) -> str:
        """Apply the template. Text that spells a control token moves to `hidden`, for a marker."""
        hidden = [] if hidden is None else hidden
        template = None if self._tokenizer.chat_template else _PLAIN_TEMPLATE
        settings = {
            **self._options,
            "chat_template": template,
            "tokenize": False,
            "add_generation_prompt": True,
            "tools": self._hide(list(tools), hidden) or None,
        }

        for ids in _CALL_IDS:
            conversation = self._hide(_conversation(messages, ids, first_call), hidden)
            try:
                return str(self._tokenizer.apply_chat_template(conversation, **settings))
            except Exception as error:  # a template is a program, and may raise anything
                refusal = error
        raise TemplateError(str(refusal)) from refusal

    def _stop_strings(self, strings: tuple[str, ...]) -> StopStrings:
        return StopStrings(strings, self._token_texts() if strings else (), self.text)

    def _decode_vocabulary(self) -> list[str]:
        """Each token's text after another token, as some lose a space when they stand first."""
        lead = self._encode("a")
        pairs = [[*lead, each] for each in range(len(self._tokenizer))]
        start = len(self.text(lead))
        texts = self._tokenizer.decode(pairs, clean_up_tokenization_spaces=False)
        return [each[start:] for each in texts]

    def _after_action(
        self, messages: Sequence[Message], calls: Sequence[Call] = (), first_call: int = 0
    ) -> list[int]:
        marked = tuple(Call(each.name, json.dumps({"mark": _ACTION})) for each in calls)
        hidden: list[str] = []
        turn = Message("assistant", "" if calls else _ACTION, marked)
        text = self.render([_HELLO, turn, *messages], (), hidden, first_call)
        if len(parts := text.split(_ACTION, len(calls) or 1)) == 1:
            raise InputError("model.name: its chat template leaves out the model's earlier turns.")
        return self._reveal(parts[-1], hidden)

    def _hide(self, value: Any, hidden: list[str]) -> Any:
        def mark(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"{_HIDDEN}{len(hidden) - 1}X"

        if isinstance(value, dict):
            return {self._hide(k, hidden): self._hide(v, hidden) for k, v in value.items()}
        if isinstance(value, list):
            return [self._hide(each, hidden) for each in value]
        return self._control_text.sub(mark, value) if isinstance(value, str) else value

    def _reveal(self, text: str, hidden: list[str]) -> list[int]:
        first, *rest = re.split(rf"{_HIDDEN}(\d+)X", text)
        ids = self._encode(first)
        for number, after in zip(rest[::2], rest[1::2], strict=True):
            ids += self._encode(hidden[int(number)], split_special_tokens=True)
            ids += self._encode(after)
        return ids

    def _encode(self, text: str, split_special_tokens: bool = False) -> list[int]:
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False
        )
        return ids


def _conversation(messages: Sequence[Message], ids: str, first_call: int) -> list[dict[str, Any]]:
    """The messages as dicts. Each call gets an id from the pattern `ids`, shared by its result."""
    conversation = [each.as_dict() for each in messages]
    unanswered: list[dict[str, str]] = []
    numbers = count(first_call)
    for message in conversation:
        if message["role"] == "tool":
            message |= unanswered.pop(0) if unanswered else {}
            continue
        unanswered = []
        for call in message.get("tool_calls", ()):
            call["id"] = ids.format(name=call["function"]["name"], number=next(numbers))
            unanswered.append({"tool_call_id": call["id"], "name": call["function"]["name"]})
    return conversation
