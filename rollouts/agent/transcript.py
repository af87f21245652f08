"""What the model has said and been told in one attempt, kept for its grader."""

import json
from array import array
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rollouts.agent.protocol import EpisodeSpec
from rollouts.rewards.conventions import Submission, ToolScores, response_text
from rollouts.rewards.grader import Grader
from rollouts.rewards.judge.tournament import cut
from rollouts.rewards.protocol import Attempt
from rollouts.sandbox.protocol import PathError
from rollouts.sandbox.workspace import Workspace
from rollouts.types.actions import Action, Grade
from rollouts.types.messages import Message
from rollouts.types.problems import Problem


class Transcript:
    def __init__(
        self,
        grader: Grader,
        spec: EpisodeSpec,
        problem: Problem,
        workspace: Workspace,
        decode: Callable[[Sequence[int]], str] | None,
    ) -> None:
        self.row, self.problem, self.workspace = spec.task.row, problem, workspace
        self._grader, self._decode = grader, decode
        self._has_group_reward = spec.has_group_reward
        self._messages: list[Message] = []
        self._turns: list[tuple[Sequence[int] | str, Sequence[int] | str]] = []
        self._token_ids = array("i")
        self._reply = Action("")
        self._replied = self._version = 0
        self.tool_scores = ToolScores()

    def add(self, messages: Sequence[Message], action: Action | None = None) -> None:
        """Records messages. With `action`, the first message is the parsed form of that turn."""
        if action:
            if self._grader.source.functions:
                told = [each.content for each in self._messages[self._replied :]]
                read = action.read_ids or "\n".join(["", *told, ""]) * bool(self._turns)
                self._turns.append((read, action.token_ids or action.text))
                self._token_ids.extend(action.token_ids)
            self._version = max(self._version, action.version)
            self._reply = replace(action, text=messages[0].content, token_ids=(), read_ids=())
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
            response=response_text(self._decode, self._turns) if self._decode else self._reply.text,
            answer=json.dumps(self.problem.answer),
            token_ids=tuple(self._token_ids),
            version=self._version,
            is_cut=self._reply.is_cut,
            tool_scores=self.tool_scores,
            options=self._grader.source.reward_args,
            updates=self._grader.config.updates,
        )
        attempt = Attempt(self.problem, submission, self._reply, self.workspace)
        return await self._grader.grade(attempt, self._has_group_reward)

    async def _exhibit(self) -> str:
        limit = self._grader.config.judge.max_result_chars
        if not self.problem.deliverables:
            return cut(self._reply.said, limit)
        sandbox, files = await self.workspace.sandbox(), []
        for path in self.problem.deliverables:
            try:
                text = (await sandbox.read(path)).decode(errors="replace")
                files.append(f"File {path}:\n{cut(text, limit // len(self.problem.deliverables))}")
            except PathError as error:
                files.append(f"File {path} cannot be read: {error}.")
        return "\n\n".join(files)
