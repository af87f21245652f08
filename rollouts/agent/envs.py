"""The `AgentEnv`s for gyms, problems and assignments. `HarnessEnv` adds tools to them."""

from rollouts.agent.protocol import History, Observation
from rollouts.agent.transcript import Transcript
from rollouts.envs.assignments.protocol import Assignment
from rollouts.sandbox.protocol import SandboxError
from rollouts.types.actions import Action, Grade
from rollouts.types.messages import Message
from rollouts.types.problems import Problem
from rollouts.types.tasks import EnvHistory, Environment, FinalError, Step


class GymAgentEnv:
    """Adapts a Gym-style environment. Each observation is shown as a user message."""

    def __init__(self, env: Environment, reads_reasoning: bool = True) -> None:
        """With `reads_reasoning`, `env` gets the whole turn, and otherwise only its reply."""
        self._env, self._reads_reasoning = env, reads_reasoning

    async def open(self, seed: int) -> Observation:
        return _as_user(await self._env.reset(seed))

    async def resume(self, history: History) -> None:
        actions = [each.call or self._text(each.action) for each in history.turns]
        observations = [history.opening, *(each.step.observation for each in history.turns)]
        await self._env.resume(
            EnvHistory(history.seed, actions, observations, history.env_snapshot)
        )

    async def step(self, action: Action) -> Observation:
        return _as_user(await self._env.step(self._text(action)))

    async def grade(self) -> Grade:
        return Grade()

    async def close(self, is_over: bool) -> None:
        await self._env.close()

    def _text(self, action: Action) -> str:
        return action.text if self._reads_reasoning else action.said


def _as_user(step: Step) -> Observation:
    system = [Message("system", step.system)] if step.system else []
    return Observation(step, [*system, Message("user", step.observation)])


class ProblemEnv:
    """A single-turn task: the first reply ends the episode."""

    def __init__(self, problem: Problem, transcript: Transcript) -> None:
        self._messages, self.grade = problem.messages, transcript.grade

    async def open(self, seed: int) -> Observation:
        return Observation(Step(self._messages[-1].content, 0.0), self._messages)

    async def resume(self, history: History) -> None:
        """There is nothing to restore, as an unfinished problem has had no reply."""

    async def step(self, action: Action) -> Observation:
        return Observation(Step("", 0.0, terminated=True))

    async def close(self, is_over: bool) -> None:
        """There is nothing to release."""


class AssignmentEnv:
    """A task that is done with tools. A reply ends the episode, and its text is not graded."""

    def __init__(self, prompt: str, assignment: Assignment) -> None:
        self._prompt, self._assignment = prompt, assignment

    async def open(self, seed: int) -> Observation:
        return _as_user(Step(self._prompt, 0.0))

    async def resume(self, history: History) -> None:
        if history.env_snapshot is not None:
            self._assignment.restore(history.env_snapshot)

    async def step(self, action: Action) -> Observation:
        return Observation(Step("", 0.0, terminated=True))

    async def grade(self) -> Grade:
        try:
            return Grade(await self._assignment.grade())
        except SandboxError as error:
            raise FinalError(f"no reward: {error}") from error

    async def close(self, is_over: bool) -> None:
        """There is nothing to release outside this process."""
