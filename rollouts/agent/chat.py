"""Turns observations into token ids, in the model's chat format, one turn at a time.

Earlier turns are never rendered or tokenized again, so a template that rewrites them, or text
that does not round-trip, cannot change what was sampled. An observation is always text: where it
spells a control token, it gets ordinary tokens.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from rollouts.errors import InputError

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '' }}{{ '\n' }}"
    "{% endfor %}Assistant:"
)
_ACTION = "ROLLOVERACTION"
_OBSERVATION = "ROLLOVEROBSERVATION"


class ChatFormat:
    def __init__(self, tokenizer: Any, end_ids: Iterable[int] = ()) -> None:
        """`end_ids` are those that the model's generation config ends a reply with."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        control = {number: token.content for number, token in added.items() if token.special}
        self._control_text = re.compile("|".join(map(re.escape, control.values())) or "(?!)")
        closing = self._encode(self._after_action(_OBSERVATION))[0]
        self.end_id: int | None = closing if closing in control else tokenizer.eos_token_id
        self.stop_ids = frozenset({self.end_id, tokenizer.eos_token_id, *end_ids} & control.keys())

    def prompt(self, observation: str, system: str | None = None) -> list[int]:
        """The first user message, up to where the model speaks."""
        if self._control_text.search(f"{system}\n{observation}"):
            marker = None if system is None else _OBSERVATION
            texts = [observation] if system is None else [system, observation]
            return self._fill(self._render(_OBSERVATION, system=marker), *texts)
        return self._encode(self._render(observation, system=system))

    def follow_up(self, observation: str, last_sampled: int) -> list[int]:
        """What closes the model's turn, shows it an observation, and lets it speak again."""
        if self._control_text.search(observation):
            ids = self._fill(self._after_action(_OBSERVATION), observation)
        else:
            ids = self._encode(self._after_action(observation))
        closed = last_sampled in self.stop_ids and ids[0] == last_sampled
        return ids[1:] if closed else ids

    def action(self, sampled: Sequence[int]) -> str:
        """A turn's text, without its end token."""
        body = sampled[:-1] if sampled[-1] in self.stop_ids else sampled
        return str(self._tokenizer.decode(list(body), clean_up_tokenization_spaces=False))

    def spoken(self, action: str) -> list[int]:
        """The tokens that a model would sample for a whole turn with this text."""
        ids = self._encode(action, split_special_tokens=True)
        return ids if self.end_id is None else [*ids, self.end_id]

    def _after_action(self, observation: str) -> str:
        _, found, rest = self._render("Hello", _ACTION, observation).partition(_ACTION)
        if not found:
            raise InputError("model.name: its chat template leaves out the model's earlier turns.")
        return rest

    def _render(self, *contents: str, system: str | None = None) -> str:
        roles = ("user", "assistant", "user")
        messages = [
            {"role": role, "content": text} for role, text in zip(roles, contents, strict=False)
        ]
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        return str(
            self._tokenizer.apply_chat_template(
                messages,
                chat_template=None if self._tokenizer.chat_template else _PLAIN_TEMPLATE,
                tokenize=False,
                add_generation_prompt=True,
            )
        )

    def _fill(self, frame: str, *texts: str) -> list[int]:
        first, *rest = frame.split(_OBSERVATION, len(texts))
        ids = self._encode(first)
        for text, after in zip(texts, rest, strict=True):
            ids += self._encode(text, split_special_tokens=True) + self._encode(after)
        return ids

    def _encode(self, text: str, split_special_tokens: bool = False) -> list[int]:
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False
        )
        return ids
