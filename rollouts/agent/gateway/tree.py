"""Finds the branch that an agent's request belongs to, and the tokens that it stands for.

A request that adds to an earlier exchange continues that turn's tokens: in its branch, or in a new
one if another request has got there first. Any other request starts a branch from its messages.
A restarted agent is given the stored turn that has the same context, wherever there is one.
"""

import json
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from rollouts.agent.conversation import Conversation
from rollouts.agent.gateway.wire import ChatRequest
from rollouts.agent.tools.format import ToolFormat
from rollouts.types.actions import Action, Grade
from rollouts.types.messages import Message
from rollouts.types.pieces import Branched, Piece, Prompted, Stepped
from rollouts.types.reasoning import split_reasoning
from rollouts.types.tasks import FinalError, Step

LOST = "the agent was started again, and did not ask for all its stored turns again"


@dataclass(eq=False)
class Turn:
    branch: int
    number: int
    ids: "array[int]"
    """Its segment, which may have grown since."""
    start: int
    action: Action | None = None
    is_complete: bool = False
    """Whether the piece that completes it has been added."""
    shown_tokens: int = 0
    """Of a stored turn: those of the piece that led to it."""
    reward: float = 0.0
    sampled_s: float = 0.0
    ended_at: float = field(default_factory=time.monotonic)

    @property
    def end(self) -> int:
        return self.start + len(self.action.token_ids) if self.action else len(self.ids)


class RequestTree:
    def __init__(
        self, conversation: Conversation, tool_format: ToolFormat, pieces: Sequence[Piece]
    ) -> None:
        self.newest: dict[int, Turn] = {}
        """Each branch's last turn."""
        self._conversation, self._tool_format = conversation, tool_format
        self._began = time.monotonic()
        self._answered: dict[bytes, Turn] = {}
        self._stored: dict[bytes, deque[Turn]] = defaultdict(deque)
        for piece in pieces:
            if isinstance(piece, Stepped):
                turn, context = self.newest[piece.branch], conversation.branches[piece.branch]
                turn.action, turn.is_complete = context.action(piece.action), True
            conversation.apply(piece)
            if piece.token_ids and not conversation.branches[piece.branch].has_open_turn:
                turn = self._begin(piece.branch)
                turn.shown_tokens = len(piece.token_ids)
                self._stored[sha256(turn.ids).digest()].append(turn)
        usage = conversation.usage
        usage.lost_tokens, usage.lost_sampled_tokens = usage.tokens, usage.sampled_tokens

    @property
    def note(self) -> str:
        """For the trajectory, once the agent has ended."""
        is_lost = any(each.end > each.start for alike in self._stored.values() for each in alike)
        return LOST * is_lost

    def place(self, question: ChatRequest) -> tuple[Turn, Sequence[Message]] | None:
        """The turn that answers it, and the messages that it adds. None if it does not fit."""
        conversation, digests = self._conversation, _digests(question, question.messages)
        known = (n for n in reversed(range(1, len(digests))) if digests[n - 1] in self._answered)
        parent = self._answered[digests[count - 1]] if (count := next(known, 0)) else None
        added = question.messages[count:] if parent else ()
        if conversation.chat.overflows(added or question.messages, conversation.max_context):
            self._refuse_if_first("far more tokens than max_context, which is")
            return None
        ids = array("i", self._tail(question, count, parent) if parent else self.prompt(question))
        whole = parent.ids[: parent.end] + ids if parent else ids
        if self._stored and (turn := self._take_stored(whole)):
            return turn, added
        if len(whole) >= conversation.max_context:
            self._refuse_if_first(f"{len(whole)} tokens, and max_context is")
            return None
        text = "\n".join(each.content for each in added or question.messages[-1:])
        if parent and not parent.is_complete:
            stepped = self.completion(parent, Grade())
            limit = question.max_tokens
            conversation.add(
                replace(stepped, observation=text, token_ids=tuple(ids), max_turn_tokens=limit)
            )
            return self._begin(parent.branch), added
        return self._branch(question, text, tuple(whole), parent), added

    def prompt(self, question: ChatRequest) -> list[int]:
        shown = self._tool_format.opening(Step("", 0.0), question.messages, question.tools)
        return self._conversation.chat.prompt(shown.messages, shown.tools)

    def note_reply(self, question: ChatRequest, reply: Message, turn: Turn) -> None:
        """`reply` is the turn as the agent was shown it."""
        self._answered[_digests(question, (*question.messages, reply))[-1]] = turn

    def completion(self, turn: Turn, grade: Grade) -> Stepped:
        """The piece that completes a turn, which the caller must add."""
        action = turn.action or self._conversation.branches[turn.branch].action()
        turn.is_complete, waited_s = True, time.monotonic() - turn.ended_at
        stepped = self._conversation.stepped(turn.branch, action, turn.reward, grade)
        return replace(stepped, waited_s=waited_s, sampled_s=turn.sampled_s)

    def _begin(self, branch: int) -> Turn:
        context = self._conversation.branches[branch]
        self.newest[branch] = Turn(branch, context.turns, context.ids, context.turn_start)
        return self.newest[branch]

    def _tail(self, question: ChatRequest, count: int, parent: Turn) -> list[int]:
        *before, reply = question.messages[:count]
        earlier = sum(len(each.calls) for each in before)
        shown = self._tool_format.follow_up(
            Step("", 0.0), question.messages[count:], reply.calls, earlier
        )
        last = parent.ids[parent.end - 1]
        return self._conversation.chat.follow_up(
            shown.messages, last, shown.calls, shown.first_call
        )

    def _take_stored(self, ids: "array[int]") -> Turn | None:
        if not (alike := self._stored.get(key := sha256(ids).digest())):
            return None
        turn = alike.popleft()
        if not alike:
            del self._stored[key]
        self._conversation.usage.lost_tokens -= turn.shown_tokens + turn.end - turn.start
        self._conversation.usage.lost_sampled_tokens -= turn.end - turn.start
        return turn

    def _branch(
        self, question: ChatRequest, text: str, ids: tuple[int, ...], parent: Turn | None
    ) -> Turn:
        conversation, branch = self._conversation, len(self._conversation.branches)
        if branch:
            conversation.add(Branched(text, ids, branch, question.max_tokens))
        else:
            shown = self._tool_format.opening(Step("", 0.0), question.messages, question.tools)
            waited_s, before = time.monotonic() - self._began, tuple(shown.messages[:-1])
            conversation.add(Prompted(text, ids, waited_s, question.max_tokens, before))
        if parent and parent.branch in conversation.kv_versions:
            conversation.kv_versions[branch] = conversation.kv_versions[parent.branch]
        return self._begin(branch)

    def _refuse_if_first(self, size: str) -> None:
        if not self._conversation.branches:
            raise FinalError(f"its prompt has {size} {self._conversation.max_context}")


def _digests(question: ChatRequest, messages: Sequence[Message]) -> list[bytes]:
    """One for each prefix of the messages. A reply counts as the same however its reasoning is
    sent back, and whatever space surrounds its parts."""
    running, digests = sha256(msgspec.json.encode(question.tools)), []
    for message in messages:
        text = message.content
        if message.role == "assistant":
            reasoning, said = split_reasoning(text)
            text = (reasoning or message.reasoning.strip()) + said.strip()
        calls = [(each.name, json.loads(each.arguments)) for each in message.calls]
        running.update(json.dumps([message.role, text, calls], sort_keys=True).encode())
        digests.append(running.digest())
    return digests
