"""Gives a source's reward to a finished attempt.

A grader that gives no reward is asked again, since the attempt may have taken hours. If it still
gives none, the trajectory fails: that is not a reward of zero.
"""

import json
from collections.abc import Awaitable, Callable, Mapping
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from rollouts.config.schema import Config, SourceConfig, is_code
from rollouts.rewards.answers import is_exact, is_same_number, looks_like_maths, number_in, quantity
from rollouts.rewards.conventions import Submission
from rollouts.rewards.functions import NO_VALUE, RewardFunctions, ask
from rollouts.rewards.host import serve_reward
from rollouts.rewards.requirements import (
    MissingDependency,
    MissingDependencyError,
    lacks_in,
    lacks_of,
)
from rollouts.rewards.statements import last_statement
from rollouts.rewards.tests import HiddenTestResult, has_closed_code, run_tests
from rollouts.sandbox.hosts.functions import FunctionHosts
from rollouts.sandbox.hosts.process import Hosted
from rollouts.sandbox.protocol import SandboxError
from rollouts.sandbox.workspace import Workspace
from rollouts.types.actions import Action, Grade
from rollouts.types.pieces import Grading, GradingProblem
from rollouts.types.problems import Problem
from rollouts.types.tasks import EnvError, FinalError

T = TypeVar("T")

_MATHS = f"{Path(__file__).with_name('maths.py')}:score"
_OF_ANSWERS = {"exact", "number", "math"}


def rewards_for(source: SourceConfig, problem: Problem) -> tuple[str, ...]:
    """The source's own, or else the built-in one that fits the problem."""
    if source.rewards or problem.tests:
        return source.rewards or ("tests",)
    return ("math",) if all(map(looks_like_maths, _golds(problem))) else ("exact",)


def flaw_of(source: SourceConfig, problem: Problem) -> str | None:
    """Why a built-in reward could never be earned on it."""
    names = set(rewards_for(source, problem))
    if "tests" in names:
        if not problem.tests:
            return "has no tests: neither test, test_list nor test_command"
        if flaw := problem.tests.flaw():
            return flaw
    if names & _OF_ANSWERS and not _golds(problem):
        wanted = source.answer_key or "answer"
        return f"has no {wanted} that is text or a number. Set answer_key, a reward or an env"
    if "number" in names and any(number_in(quantity(e).value) is None for e in _golds(problem)):
        return f'has the answer {problem.answer!r:.60}, which is no number. Use reward = "math"'
    return None


def _golds(problem: Problem) -> list[str]:
    """A list holds answers that are all right."""
    answers = problem.answer if isinstance(problem.answer, list) else [problem.answer]
    is_plain = all(isinstance(e, str | int | float) and e == e for e in answers)  # NaN is not
    texts = (format(Decimal(str(e)), "f") if isinstance(e, float) else str(e) for e in answers)
    return list(texts) if is_plain else []


class Grader:
    def __init__(
        self, config: Config, source: SourceConfig, texts: Mapping[str, bytes] = {}
    ) -> None:
        self.config, self.source = config, source
        self.functions = RewardFunctions(source, config.env, texts)
        self._maths = FunctionHosts(Hosted(serve_reward, "reward", _MATHS), config.env)
        self._lacks: dict[int, list[MissingDependency]] = {}  # by the hash of a row

    async def close(self) -> None:
        await self._maths.close()
        await self.functions.close()

    async def grade(
        self,
        problem: Problem,
        submission: Submission,
        reply: Action,
        workspace: Workspace,
        has_group_reward: bool,
    ) -> Grade:
        """The weighted sum of those rewards that do not pass over the task."""
        weighted = self.source.weighted_rewards or [(rewards_for(self.source, problem)[0], 1.0)]
        built_in = {name: 0.0 for name, _ in weighted if not is_code(name)}
        details = Grading()
        for name in built_in.keys() & _OF_ANSWERS:
            built_in[name] = await self._retried(
                partial(self._by_answer, name, problem, submission, reply)
            )
        if "tests" in built_in:
            verdict = await self._retried(
                partial(self._by_tests, problem, submission.row, reply, workspace)
            )
            built_in["tests"] = float(verdict.has_passed)
            timed_out = GradingProblem.TIMED_OUT if verdict.has_timed_out else None
            details = Grading(output=verdict.report(), problem=timed_out)
        details = replace(details, parts=built_in if weighted[1:] else {})
        if self.source.functions:
            details = replace(details, submission=msgspec.msgpack.encode(submission))
        if self.source.functions and not has_group_reward:
            [score] = await self.functions.scores([submission])
            if score.value is None and not built_in:
                raise FinalError(NO_VALUE)
            details = replace(details, by_functions=score.value or 0.0, function_parts=score.parts)
        reward = details.by_functions + sum(weight * built_in.get(e, 0.0) for e, weight in weighted)
        states_answer = bool(last_statement(reply.said)) if built_in.keys() & _OF_ANSWERS else None
        return Grade(reward, states_answer=states_answer, details=details)

    async def try_tests(
        self, problem: Problem, workspace: Workspace
    ) -> tuple[list[MissingDependency], HiddenTestResult]:
        """What they lack, and their verdict, before the policy has acted."""
        prompts = "\n".join(each.system for each in self.config.harnesses_of(self.source))
        async with workspace.untouched(problem.files) as sandbox:
            return await lacks_of(problem, prompts, sandbox, self.config.sandbox)

    async def _retried(self, grade: Callable[[], Awaitable[T]]) -> T:
        for _ in range(1 + self.config.env.retries):
            try:
                return await grade()
            except FinalError:
                raise
            except (EnvError, SandboxError) as error:
                reason = str(error)
        raise FinalError(f"no reward: {reason}")

    async def _by_answer(
        self, name: str, problem: Problem, submission: Submission, reply: Action
    ) -> float:
        """Built-in rewards read no reasoning."""
        said = reply.said
        if reply.is_cut and not ((statement := last_statement(said)) and statement.is_closed):
            return 0.0
        if name != "math":
            is_right = is_exact if name == "exact" else is_same_number
            return float(any(is_right(said, gold) for gold in _golds(problem)))
        plain = replace(submission, completion=(), response=said, token_ids=())
        cases = (replace(plain, answer=json.dumps(each)) for each in _golds(problem))
        return max([(await ask(self._maths, [each]))[0].value or 0.0 for each in cases])

    async def _by_tests(
        self, problem: Problem, row: str, reply: Action, workspace: Workspace
    ) -> HiddenTestResult:
        assert problem.tests, "its file was checked"
        on_workspace = problem.tests.is_on_workspace
        if reply.is_cut and not (on_workspace or has_closed_code(reply.said)):
            return HiddenTestResult(
                False, "were not run, as the reply was cut before its code ended"
            )
        if on_workspace and workspace.fault:
            return HiddenTestResult(False, f"were not run: {workspace.fault}")
        async with workspace.for_grading(on_workspace) as sandbox:
            verdict = await run_tests(problem.tests, reply.said, sandbox, self.config.sandbox)
        if complaints := lacks_in(verdict):
            if hash(row) not in self._lacks:
                self._lacks[hash(row)], _ = await self.try_tests(problem, workspace)
            for lack in sorted(complaints.intersection(self._lacks[hash(row)])):
                raise MissingDependencyError(f"no reward: {lack}")
        return verdict
