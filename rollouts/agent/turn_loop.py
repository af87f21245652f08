"""Plays one branch against an `AgentEnv`: sample a turn, pass it on, and repeat to an end.

A turn's tokens are committed before the environment acts on them. At any limit the reward so far
stands. The sub-agents that a turn starts are played to their ends, all at once, before its step.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from math import inf

from msgspec.structs import replace

from rollouts.agent.context import TokenContext
from rollouts.agent.conversation import Conversation, StopReason
from rollouts.agent.protocol import AgentEnv, Delegating, History, Observation, PastTurn
from rollouts.types.actions import Action, Grade
from rollouts.types.messages import Message
from rollouts.types.pieces import Branched, Piece, Prompted, Rewritten, Stepped, SummaryAsked
from rollouts.types.tasks import FinalError, Step


class TurnLoop:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation, self._chat = conversation, conversation.chat
        self._limit = conversation.max_context
        self._system: Sequence[Message] = ()
        self._acting = asyncio.Lock()
        self._stored: dict[tuple[int, int] | None, int] = {}  # sub-agents' branches, by origin
        self._past: dict[int, list[PastTurn]] = defaultdict(list)
        self._ended: set[int] = set()

    async def play(self, env: AgentEnv, pieces: list[Piece]) -> StopReason:
        """The result is sent with the last piece, so a resumed attempt always has a turn left."""
        await (self._resume(env, pieces) if pieces else self._open(env))
        pieces.clear()
        context, usage = self._conversation.branches[0], self._conversation.usage
        if context.turn_start >= self._limit and not usage.sampled_tokens:
            raise FinalError(
                f"its prompt has {len(context.ids)} tokens, and max_context is {self._limit}"
            )
        return await self._play(context, env)

    async def _open(self, env: AgentEnv) -> None:
        began, start = time.monotonic(), self._conversation.start
        observed = await env.open(start.env_seed)
        waited_s, step = time.monotonic() - began, observed.step
        if step.is_too_long or self._chat.overflows(observed.messages, self._limit):
            raise FinalError(
                f"its prompt has far more tokens than max_context, which is {self._limit}"
            )
        *before, last = observed.messages
        prefaced = [*before, replace(last, content=start.preface + last.content)]
        prompted = Prompted(
            step.observation,
            tuple(self._chat.prompt(prefaced, observed.tools)),
            waited_s,
            step.max_turn_tokens,
            preamble=tuple(before),
            unprefaced_ids=tuple(
                self._chat.prompt(observed.messages, observed.tools) if start.preface else ()
            ),
            tools=step.tools,
        )
        self._system = [each for each in before[:1] if each.role == "system"]
        self._conversation.add(prompted, step.snapshot, observed.workspace)

    async def _resume(self, env: AgentEnv, pieces: Sequence[Piece]) -> None:
        conversation, turns = self._conversation, []
        for piece in pieces:
            self._ended.discard(piece.branch)
            if isinstance(piece, Branched):
                self._stored[piece.origin] = piece.branch
            elif isinstance(piece, Stepped):
                action = conversation.branches[piece.branch].action(piece.action)
                turns.append(PastTurn(action, piece))
                self._past[piece.branch] += turns[-1:] if piece.branch else []
                self._ended |= set() if piece.token_ids else {piece.branch}
            conversation.apply(piece)
        first, start = pieces[0], conversation.start
        assert isinstance(first, Prompted)
        self._system = [each for each in first.preamble[:1] if each.role == "system"]
        await env.resume(
            History(start.env_seed, first.text, turns, start.env_snapshot, first.tools)
        )

    async def _play(self, context: TokenContext, env: AgentEnv) -> StopReason:
        conversation = self._conversation
        while True:
            began = time.monotonic()
            await conversation.sample_turn(context.branch)
            if context.asked:
                conversation.add(context.compacted())
                await conversation.sample_turn(context.branch)
            action, ended = context.action(), time.monotonic()
            has_effects = True
            if isinstance(env, Delegating):
                await self._play_sub_agents(context, env.sub_agents(action))
                has_effects = env.has_effects(action)
            # Snapshots are stored in the order of their turns, each before the next is taken.
            async with self._acting if has_effects else nullcontext():
                await conversation.committed()
                if stop := await self._step(context, env, action, (began, ended)):
                    return stop

    async def _play_sub_agents(self, lead: TokenContext, envs: Sequence[AgentEnv]) -> None:
        plays = (self._play_sub_agent(env, (lead.turns, n)) for n, env in enumerate(envs))
        tasks = [asyncio.ensure_future(each) for each in plays]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _play_sub_agent(self, env: AgentEnv, origin: tuple[int, int]) -> None:
        conversation = self._conversation
        if branch := self._stored.get(origin):
            await env.resume(History(0, "", self._past[branch], None))
        else:
            observed = await env.open(0)
            ids = tuple(self._chat.prompt([*self._system, observed.messages[-1]], observed.tools))
            if len(ids) >= self._limit or conversation.branches[0].tokens_left <= 0:
                return
            branch = len(conversation.branches)
            conversation.add(Branched(observed.step.observation, ids, branch, origin=origin))
            if 0 in conversation.kv_versions:
                conversation.kv_versions[branch] = conversation.kv_versions[0]
        if branch not in self._ended:
            await self._play(conversation.branches[branch], env)
            conversation.forget(branch)

    async def _step(
        self, context: TokenContext, env: AgentEnv, action: Action, times: tuple[float, float]
    ) -> StopReason | None:
        step = (observed := await env.step(action)).step
        stop = self._stop_reason(context, step)
        follow_up = None if stop else self._follow_up(context, observed)
        stop = stop or (None if follow_up else StopReason.MAX_CONTEXT)
        grade = await env.grade() if stop else Grade()
        stepped = replace(
            self._conversation.stepped(context.branch, action, step.reward, grade),
            observation=step.observation,
            token_ids=follow_up if isinstance(follow_up, tuple) else (),
            waited_s=time.monotonic() - times[1],
            max_turn_tokens=step.max_turn_tokens,
            sampled_s=times[1] - times[0],
            results=observed.results,
            calls=observed.outcomes,
            terminated=step.terminated,
            note=step.note or grade.note,
        )
        self._conversation.add(stepped, step.snapshot, observed.workspace)
        if isinstance(follow_up, Rewritten | SummaryAsked):
            self._conversation.add(follow_up)  # with no wait between, both are committed together
        return stop

    def _follow_up(
        self, context: TokenContext, observed: Observation
    ) -> tuple[int, ...] | Rewritten | SummaryAsked | None:
        """Returns the observation's ids, a rewrite or a summary request. None if nothing fits."""
        if observed.step.is_too_long or self._chat.overflows(observed.messages, self._limit):
            return None
        shown = self._chat.follow_up(
            observed.messages, context.ids[-1], observed.calls, observed.first_call
        )
        if (follow_up := context.make_room(shown)) is None:
            return tuple(shown) if len(context.ids) + len(shown) < self._limit else None
        return follow_up if len(follow_up.token_ids) < self._limit else None

    def _stop_reason(self, context: TokenContext, step: Step) -> StopReason | None:
        if step.terminated:
            return StopReason.TERMINATED
        if step.truncated:
            return StopReason.TRUNCATED
        if context.tokens_left <= 0:
            return StopReason.MAX_TOKENS
        if context.turns + 1 >= (self._conversation.sampling.max_turns or inf):
            return StopReason.MAX_TURNS
        return None
