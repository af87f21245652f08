"""The built-in rewards that compare a reply's stated answer with its row's."""

import json
from decimal import Decimal
from pathlib import Path

from msgspec.structs import replace

from rollouts.config.schema import Config
from rollouts.config.sources.files import PromptSource
from rollouts.rewards.answers import is_exact, is_same_number, number_in, quantity
from rollouts.rewards.conventions import Submission
from rollouts.rewards.functions import ask
from rollouts.rewards.host import serve_reward
from rollouts.rewards.protocol import Attempt, BuiltInReward
from rollouts.rewards.statements import last_statement
from rollouts.sandbox.hosts.functions import FunctionHosts
from rollouts.sandbox.hosts.process import Hosted
from rollouts.types.actions import Grade
from rollouts.types.problems import Problem

_MATHS = f"{Path(__file__).with_name('maths.py')}:score"


def right_answers(problem: Problem) -> list[str]:
    """Returns the accepted answers as text, or [] unless all of them are text or numbers."""
    answers = problem.answer if isinstance(problem.answer, list) else [problem.answer]
    is_plain = all(isinstance(e, str | int | float) and e == e for e in answers)  # rejects NaN
    texts = (format(Decimal(str(e)), "f") if isinstance(e, float) else str(e) for e in answers)
    return list(texts) if is_plain else []


class _ByAnswer(BuiltInReward):
    @classmethod
    def flaw(cls, config: Config, source: PromptSource, problem: Problem) -> str | None:
        if right_answers(problem):
            return None
        wanted = source.answer_key or "answer"
        return f"has no {wanted} that is text or a number. Set answer_key, a reward or an env"

    async def grade(self, attempt: Attempt) -> Grade:
        said = attempt.reply.said
        statement = last_statement(said)
        may_earn = not attempt.reply.is_cut or (statement and statement.is_closed)
        for answer in right_answers(attempt.problem) if may_earn else ():
            if await self.is_right(said, answer, attempt.submission):
                return Grade(1.0, states_answer=bool(statement))
        return Grade(0.0, states_answer=bool(statement))

    async def is_right(self, said: str, answer: str, submission: Submission) -> bool:
        raise NotImplementedError


class Exact(_ByAnswer):
    async def is_right(self, said: str, answer: str, submission: Submission) -> bool:
        return is_exact(said, answer)


class Number(_ByAnswer):
    @classmethod
    def flaw(cls, config: Config, source: PromptSource, problem: Problem) -> str | None:
        if any(number_in(quantity(each).value) is None for each in right_answers(problem)):
            return f'has the answer {problem.answer!r:.60}, which is no number. Use reward = "math"'
        return super().flaw(config, source, problem)

    async def is_right(self, said: str, answer: str, submission: Submission) -> bool:
        return is_same_number(said, answer)


class Math(_ByAnswer):
    """Compares answers with math-verify, in a host process as it uses signals and can hang."""

    def __init__(self, config: Config, source: PromptSource) -> None:
        super().__init__(config, source)
        self._hosts = FunctionHosts(Hosted(serve_reward, "reward", _MATHS), config.env)

    async def is_right(self, said: str, answer: str, submission: Submission) -> bool:
        plain = replace(submission, completion=(), response=said, token_ids=())
        [score] = await ask(self._hosts, [replace(plain, answer=json.dumps(answer))])
        return bool(score.value)

    async def close(self) -> None:
        await self._hosts.close()
