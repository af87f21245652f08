"""What a model is asked, in steps that a small one can take. Each has worked examples."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, defstruct

from rollouts.base.chat_api import MalformedReplyError
from synth.endpoint import Endpoint
from synth.tasks.gates import Gate, RejectedError

T = TypeVar("T")

_Phrase = Annotated[str, Meta(max_length=60)]

_REST = "( [-a-zA-Z0-9_'.]{1,24}){0,14}"

_CHOOSE = (
    "Choose the answer that a reader is likeliest to look up. Reply in JSON.\n\n"
    "Kestrel: A small glider built for Norway, designed by Ilmar Works.\n"
    "Answers: Norway; Ilmar Works",
    '{"answer": "Ilmar Works"}',
)
_WRITE = (
    "Write a question that asks for what is missing. Reply in JSON.\n\n"
    "Kestrel was designed by ___.",
    '{"question": "Who designed Kestrel?"}',
    "oven.preheat raises ___ if the door is open.",
    '{"question": "Which exception does oven.preheat raise if the door is open?"}',
    "Tarn is a variant of ___.",
    '{"question": "Which game is Tarn a variant of?"}',
    "Lumen Guild was founded in the year ___.",
    '{"question": "In which year was the Lumen Guild founded?"}',
    "Osprey comes from ___.",
    '{"question": "Where does Osprey come from?"}',
    "Vela was made for ___.",
    '{"question": "Which machine was Vela made for?"}',
)
_CLASSIFY = (
    "Say in one word what kind of thing the subject is. Reply in JSON.\n\n"
    "Kestrel: A small glider for schools.",
    '{"kind": "glider"}',
    "Ilmar Works: The Finnish aircraft company that built gliders.",
    '{"kind": "company"}',
)
_SOLVE = (
    "Give every answer that fits the question, each in a few words. Use the sources if there are "
    "any, and else your best guess. Reply in JSON.\n\n"
    "Kestrel: A small glider designed by Ilmar Works in 1968.\n\n"
    "Question: Who designed the Kestrel glider?",
    '{"answers": ["Ilmar Works"]}',
    "Tarn: A board game that is played in Norway. It is also popular in Chile.\n\n"
    "Question: Where is Tarn played?",
    '{"answers": ["Norway", "Chile"]}',
    "Heron: A glider based on Kestrel.\n\nKestrel: A small glider, first flown in 1968.\n\n"
    "Question: When was the glider that Heron is based on first flown?",
    '{"answers": ["1968"]}',
    "Question: Which gas do plants take in?",
    '{"answers": ["carbon dioxide"]}',
    "oven.preheat: Heats the oven. If the door is open, DoorError is raised.\n\n"
    "Question: Which exception does oven.preheat raise if the door is open?",
    '{"answers": ["DoorError"]}',
)


class _Answers(Struct):
    answers: Annotated[list[_Phrase], Meta(max_length=3)]


class Steps:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    async def choice(self, subject: str, sentence: str, spans: Sequence[str]) -> str:
        if len(spans) == 1:
            return spans[0]
        among: Any = Literal[tuple(spans)]
        prompt = f"{subject}: {sentence}\nAnswers: {'; '.join(spans)}"
        return await self._text(_CHOOSE, prompt, "answer", among)

    async def noun(self, subject: str, definition: str, nouns: Sequence[str]) -> str:
        """The one of a definition's nouns that says what its subject is."""
        among: Any = Literal[tuple(nouns)]
        return await self._text(_CLASSIFY, f"{subject}: {definition}", "kind", among)

    async def question(self, subject: str, statement: str, openings: str) -> str:
        """A question for the gap in a statement. It is held to a pattern that has the subject."""
        name = re.sub(r"[.+*?()|^$\[\]{}]", r"\\\g<0>", subject)
        pattern = Meta(pattern=f"^{openings} (the )?{name}{_REST}\\?$")
        return await self._text(_WRITE, statement, "question", Annotated[str, pattern])

    async def answers(self, question: str, passages: Sequence[str]) -> list[str]:
        """What a solver finds that sees only these passages, and never the draft's answer."""
        prompt = "\n\n".join([*passages, f"Question: {question}"])
        return (await self._ask(_SOLVE, prompt, _Answers)).answers

    async def _text(self, examples: Sequence[str], prompt: str, key: str, kind: Any) -> str:
        return str(
            getattr(await self._ask(examples, prompt, defstruct("Reply", [(key, kind)])), key)
        )

    async def _ask(self, examples: Sequence[str], prompt: str, kind: type[T]) -> T:
        try:
            return await self._endpoint.ask([*examples, prompt], kind)
        except MalformedReplyError:
            raise RejectedError(Gate.MALFORMED) from None
