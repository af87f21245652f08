"""A source's reward functions, called on one trajectory or on a whole group."""

import asyncio
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice

import msgspec

from rollouts.config.sources.files import PromptSource
from rollouts.rewards.conventions import FunctionScore, Submission
from rollouts.rewards.host import serve_reward
from rollouts.sandbox.hosts.functions import FunctionHosts, HostPool
from rollouts.types.messages import Message
from rollouts.types.problems import Problem
from rollouts.types.tasks import EnvError, FinalError

NO_VALUE = "no reward: the function returned None, not a finite number"
_REPLY = "<think>\n{0}\n</think>\n<answer>\n\\boxed{{{1}}}\n</answer>"
_CODE = "```python\n{}\n```"
_LONG = "Let me check that again. " * 9
_AGGREGATES = re.compile(r"\b(Counter|most_common|m(ax|in|ean|edian)|sorted|std|stdev|argsort)\(")


class RewardFunctions:
    def __init__(self, source: PromptSource, pool: HostPool) -> None:
        self._source, self._tries = source, 1 + pool.config.retries
        self._hosts = {each: pool.of(serve_reward, "reward", each) for each in source.functions}

    async def check(self) -> None:
        """Raises `EnvError` unless every function loads and follows a known convention."""
        for hosts in self._hosts.values():
            await hosts.facts()

    async def scores(self, batch: Sequence[Submission]) -> list[FunctionScore]:
        """Returns each submission's weighted sum over the functions that do not skip it.

        A function that fails is retried, since the attempt may have taken hours.
        """
        by_name = {name: await self._ask_retrying(name, batch) for name in self._hosts}
        own = [(name, weight) for name, weight in self._source.weighted_rewards if name in by_name]
        sums = []
        for place in range(len(batch)):
            scores = [(name, weight, by_name[name][place]) for name, weight in own]
            terms = [weight * e.value for _, weight, e in scores if e.value is not None]
            sums.append(FunctionScore(sum(terms) if terms else None, self._parts(scores)))
        return sums

    async def compare_siblings(self, row: str, problem: Problem, group_size: int) -> bool:
        """Whether a function needs whole groups: its trial scores differ in a batch and alone.

        If it gives all the trials one score, its source code is searched for aggregation instead.
        """
        if self._source.group_reward is not None:
            return self._source.group_reward
        trials = [self._trial(row, problem, each) for each in _trial_replies(problem)]
        for hosts in self._hosts.values():
            if not (facts := await hosts.facts())["takes_batches"]:
                continue
            together: list[tuple[Submission, float | None]] = []
            for batch in (trials, list(islice(cycle(trials), group_size))):
                with suppress(EnvError):  # the function may require a full group
                    together = together or [
                        (one, e.value)
                        for one, e in zip(batch, await ask(hosts, batch), strict=True)
                    ]
            for one, value in together:
                if not await _same_alone(hosts, one, value):
                    return True
            if len({value for _, value in together}) == 1 and _AGGREGATES.search(facts["text"]):
                return True
        return False

    async def _ask_retrying(self, name: str, batch: Sequence[Submission]) -> list[FunctionScore]:
        hosts = self._hosts[name]
        for _ in range(self._tries):
            try:
                if (await hosts.facts())["takes_batches"]:
                    return await ask(hosts, batch)
                return [e for [e] in await asyncio.gather(*(ask(hosts, [one]) for one in batch))]
            except EnvError as error:
                reason = str(error)
        raise FinalError(f"no reward: {reason}")

    def _parts(self, scores: Sequence[tuple[str, float, FunctionScore]]) -> dict[str, float]:
        """Names the reward's parts. A name that is taken gets its function or file as a prefix."""
        parts: dict[str, float] = {}
        taken = set(self._source.rewards)
        for path, _, score in scores:
            function = path.rpartition(":")[2]
            if len(self._source.rewards) > 1 and score.value is not None:
                is_taken = function in parts or function in taken
                parts[path.rpartition("/")[2] if is_taken else function] = score.value
            for name, value in score.parts.items():
                parts[f"{function}.{name}" if name in parts or name in taken else name] = value
        return parts

    def _trial(self, row: str, problem: Problem, reply: str) -> Submission:
        return Submission(
            row=row,
            source=self._source.name,
            prompt=problem.messages,
            completion=(Message("assistant", reply),),
            response=reply,
            answer=json.dumps(problem.answer),
            token_ids=tuple(reply.encode(errors="replace")),
            updates=1,
            options=self._source.reward_args,
        )


def _trial_replies(problem: Problem) -> list[str]:
    """Returns right and wrong replies, short and long, with a wrong answer in the majority."""
    right = problem.reference_replies()
    wrong = [_REPLY.format(text, number) for text, number in (("So", 71), (_LONG, 71), ("So", 72))]
    code = [_CODE.format("print(7)"), _CODE.format("x = 7\n" * 9 + "print(x)")]
    longer = [f"<think>{_LONG}</think>{each}" for each in right[:2]]
    return [*wrong, wrong[0], *right, *longer, *code, "I do not know."]


async def ask(hosts: FunctionHosts, batch: Sequence[Submission]) -> list[FunctionScore]:
    answer = await hosts.call(msgspec.json.encode(batch).decode())
    return msgspec.json.decode(answer, type=list[FunctionScore])


async def _same_alone(hosts: FunctionHosts, submission: Submission, value: float | None) -> bool:
    try:
        [alone] = await ask(hosts, [submission])
    except EnvError:
        return False
    if alone.value is None or value is None:
        return alone.value is value
    return math.isclose(alone.value, value, rel_tol=1e-4, abs_tol=1e-6)
