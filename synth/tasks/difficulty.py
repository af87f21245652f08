"""Measures a draft's difficulty: a policy plays it, with the commands that a run would offer."""

import asyncio
from collections.abc import Callable

from msgspec import Struct

from rollouts.base.chat_api import ApiError, ChatApi, RefusedError
from rollouts.base.errors import RunError
from rollouts.types.reasoning import after_reasoning
from rollouts.types.tasks import Environment
from synth.tasks.gates import Gate, require
from synth.tasks.solver import PASS_REWARD

KEY_VARIABLE = "ROLLOVER_POLICY_KEY"
TIMEOUT_S = 1800.0
EPISODES_AT_ONCE = 32


class PolicyOptions(Struct, frozen=True, kw_only=True):
    url: str
    name: str
    samples: int = 8
    pass_rate: tuple[float, float] = (0.1, 0.9)
    max_turn_tokens: int | None = None


class Policy:
    def __init__(self, options: PolicyOptions) -> None:
        self._api = ChatApi(
            options.url, options.name, options.max_turn_tokens, TIMEOUT_S, KEY_VARIABLE
        )
        self.counts, self._options = self._api.counts, options
        self._places = asyncio.Semaphore(EPISODES_AT_ONCE)

    async def pass_rate(self, environment: Callable[[], Environment]) -> float:
        """Plays a draft. Raises `RejectedError` if its pass rate is outside the band."""
        playing = [
            asyncio.ensure_future(self._play(environment)) for _ in range(self._options.samples)
        ]
        try:
            rate = sum(await asyncio.gather(*playing)) / len(playing)
        finally:
            for each in playing:
                each.cancel()
        least, most = self._options.pass_rate
        require(rate >= least, Gate.TOO_HARD)
        require(rate <= most, Gate.TOO_EASY)
        return rate

    async def _play(self, environment: Callable[[], Environment]) -> bool:
        async with self._places:
            env, turns, reward = environment(), list[str](), 0.0
            try:
                step = await env.reset(0)
                while not (step.terminated or step.truncated):
                    if (reply := await self._reply([*turns, step.observation])) is None:
                        break
                    turns += [step.observation, reply]
                    step = await env.step(reply)
                    reward += step.reward
            finally:
                await env.close()
        self.counts["episodes"] += 1
        return reward > PASS_REWARD

    async def _reply(self, turns: list[str]) -> str | None:
        """The policy's next reply without its thinking, or None if the chat has grown too long."""
        try:
            text, tokens = await self._api.ask(turns, None, temperature=1)
        except ApiError as error:
            if isinstance(error, RefusedError) and len(turns) > 1:
                self.counts["episodes that the server cut short"] += 1
                return None
            raise RunError(f"{error}. Check --policy-url, --policy and {KEY_VARIABLE}.") from error
        self.counts["tokens"] += tokens
        return after_reasoning(text).strip()
