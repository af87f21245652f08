"""Gives a source's reward to a finished attempt.

A grader that gives no reward is asked again, since the attempt may have taken hours. If it still
gives none, the trajectory fails: that is not a reward of zero.
"""

import json
from array import array
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rollouts.agent.scene import Action, Grade
from rollouts.config import Config, SourceConfig
from rollouts.envs.messages import Message
from rollouts.envs.problems import Problem
from rollouts.envs.protocol import EnvError, FinalError
from rollouts.envs.user.functions import FunctionHosts
from rollouts.judge.tournament import cut
from rollouts.rewards.answers import (
    is_exact,
    is_same_number,
    looks_like_maths,
    number_in,
    quantity,
)
from rollouts.rewards.conventions import Submission
from rollouts.rewards.statements import last_statement
from rollouts.rewards.tests import has_closed_code, passes
from rollouts.sandbox.protocol import PathError, SandboxError
from rollouts.sandbox.workspace import Workspace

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
    def __init__(self, config: Config, source: SourceConfig) -> None:
        self.config, self.source = config, source
        self._hosts = {name: FunctionHosts(name, "reward", config.env) for name in source.functions}
        self._maths = FunctionHosts(_MATHS, "reward", config.env)

    async def check(self) -> None:
        """Raises `EnvError` unless each function loads, and follows a convention."""
        for hosts in self._hosts.values():
            await hosts.facts()

    async def close(self) -> None:
        for hosts in (self._maths, *self._hosts.values()):
            await hosts.close()

    async def grade(
        self, problem: Problem, submission: Submission, reply: Action, workspace: Workspace
    ) -> float:
        """The weighted sum of those rewards that do not pass over the task."""
        names = rewards_for(self.source, problem)
        for _ in range(1 + self.config.env.retries):
            try:
                values = [
                    await self._one(name, problem, submission, reply, workspace) for name in names
                ]
            except (EnvError, SandboxError) as error:
                reason = str(error)
                continue
            weighted = zip(self.source.reward_weights or [1.0] * len(names), values, strict=True)
            if terms := [weight * value for weight, value in weighted if value is not None]:
                return sum(terms)
            reason = "the function returned None, not a finite number"
        raise FinalError(f"no reward: {reason}")

    async def _one(
        self,
        name: str,
        problem: Problem,
        submission: Submission,
        reply: Action,
        workspace: Workspace,
    ) -> float | None:
        """A function gets the submission as it is. Built-in rewards read no reasoning."""
        said = reply.said
        if name == "agent":
            return 0.0  # it has come turn by turn, with its weight
        if name == "tests":
            assert problem.tests, "its file was checked"
            if reply.is_cut and not (problem.tests.is_on_workspace or has_closed_code(said)):
                return 0.0
            async with workspace.for_grading(problem.tests.is_on_workspace) as sandbox:
                return float(await passes(problem.tests, said, sandbox))
        if name in _OF_ANSWERS and reply.is_cut:
            statement = last_statement(said)
            if not (statement and statement.is_closed):
                return 0.0
        if name in ("exact", "number"):
            is_right = is_exact if name == "exact" else is_same_number
            return float(any(is_right(said, gold) for gold in _golds(problem)))
        if name == "math":
            plain = replace(submission, completion=(Message("assistant", said),), token_ids=())
            cases = (replace(plain, answer=json.dumps(each)) for each in _golds(problem))
            return max([await _ask(self._maths, each) or 0.0 for each in cases])
        return await _ask(self._hosts[name], submission)


class Transcript:
    """What the model has said and been told in one attempt, kept for its grader."""

    def __init__(self, grader: Grader, row: str, problem: Problem, workspace: Workspace) -> None:
        self.row, self.problem, self.workspace = row, problem, workspace
        self._grader = grader
        self._messages: list[Message] = []
        self._token_ids = array("i")
        self._reply = Action("")
        self._replied = self._version = 0

    def add(self, messages: Sequence[Message], action: Action | None = None) -> None:
        """With `action`, the first of them is what was made of that turn."""
        if action:
            self._version = max(self._version, action.version)
            self._token_ids.extend(action.token_ids)
            self._reply = replace(action, text=messages[0].content, token_ids=())
            self._replied = len(self._messages) + 1
        self._messages += messages

    async def grade(self) -> Grade:
        if self._grader.source.is_judged:
            return Grade(exhibit=await self._exhibit())
        submission = Submission(
            row=self.row,
            source=self._grader.source.name,
            prompt=self.problem.messages,
            completion=tuple(self._messages[: self._replied]),
            answer=json.dumps(self.problem.answer),
            token_ids=tuple(self._token_ids),
            version=self._version,
            updates=self._grader.config.updates,
        )
        reward = await self._grader.grade(self.problem, submission, self._reply, self.workspace)
        if _OF_ANSWERS.isdisjoint(rewards_for(self._grader.source, self.problem)):
            return Grade(reward)
        return Grade(reward, states_answer=bool(last_statement(self._reply.said)))

    async def _exhibit(self) -> str:
        limit = self._grader.config.judge.max_result_chars
        if not self.problem.deliverables:
            return cut(self._reply.said, limit)
        sandbox, files = await self.workspace.awake(), []
        for path in self.problem.deliverables:
            try:
                text = (await sandbox.read(path)).decode(errors="replace")
                files.append(f"File {path}:\n{cut(text, limit // len(self.problem.deliverables))}")
            except PathError as error:
                files.append(f"File {path} cannot be read: {error}.")
        return "\n\n".join(files)


async def _ask(hosts: FunctionHosts, submission: Submission) -> float | None:
    value: float | None = json.loads(await hosts.call(msgspec.json.encode(submission).decode()))
    return value
