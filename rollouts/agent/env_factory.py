"""Makes each episode's `AgentEnv`, from what a worker's episodes share."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, NamedTuple

from rollouts.agent.envs import AssignmentEnv, GymAgentEnv, HarnessEnv, ProblemEnv
from rollouts.agent.protocol import AgentEnv, EpisodeSpec
from rollouts.agent.tools.episode_tools import EpisodeTools
from rollouts.agent.tools.format import ToolFormat
from rollouts.agent.tools.harness_tools import HarnessTools
from rollouts.agent.transcript import Transcript
from rollouts.config.schema import Config, HarnessConfig
from rollouts.config.sources.files import AgentSource, EnvSource, PromptSource
from rollouts.envs.assignments.catalog import assignment_of, brief_of
from rollouts.envs.assignments.protocol import AssignmentResources
from rollouts.envs.factory import TaskEnvs
from rollouts.models.chat import ChatFormat
from rollouts.rewards.grader import Grader
from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.protocol import Sandboxes
from rollouts.sandbox.providers import open_sandboxes
from rollouts.sandbox.workspace import Workspace
from rollouts.tasks.rows import assigned_row, problem_in

if TYPE_CHECKING:
    from rollouts.agent.gateway.process import AgentLauncher
    from rollouts.agent.gateway.server import Gateway


class RunFiles(NamedTuple):
    code: Mapping[str, bytes] = {}
    """The source code of the files that give rewards, by path, as the run read them."""
    folders: Sequence[str] = ()
    """The run's own folders, which are hidden from sandboxes and confined agents."""


class EnvFactory:
    def __init__(
        self, config: Config, chat: ChatFormat | None, run_id: str, files: RunFiles | None = None
    ) -> None:
        self._config, self._chat, self._run_id = config, chat, run_id
        code, folders = files or RunFiles()
        self._hidden = [*folders, *config.task_files.values()]
        self._task_envs = TaskEnvs(config, code)
        self.graders = {
            n: Grader(config, e, code)
            for n, e in enumerate(config.tasks)
            if isinstance(e, PromptSource)
        }
        harnesses = (HarnessConfig(), *config.harnesses)
        self.harness_tools = {each.name: HarnessTools(each, config.env) for each in harnesses}
        self._tool_formats = {each.name: ToolFormat(each, chat) for each in harnesses}
        self.grading = GradingSandboxes(config, run_id)
        self._sandboxes: Sandboxes | None = None
        self._gateway: Gateway | None = None
        self._launchers: dict[int, AgentLauncher] = {}

    def env(self, spec: EpisodeSpec) -> AgentEnv:
        source = self._config.tasks[spec.source]
        tool_format = self._tool_formats[spec.harness.name]
        harness_tools = self.harness_tools[spec.harness.name]
        if assigned := assigned_row(source, spec.task):
            brief = brief_of(assigned, spec.bundle)
            workspace = self._workspace(spec, {k: v.encode() for k, v in brief.files.items()})
            assignment = assignment_of(
                assigned, brief, AssignmentResources(workspace, self.grading)
            )
            episode_tools = EpisodeTools(harness_tools, workspace, assignment)
            return HarnessEnv(
                AssignmentEnv(assigned.prompt, assignment), tool_format, episode_tools
            )
        problem = problem_in(source, spec.task)
        workspace = self._workspace(
            spec, problem.files if problem and not isinstance(source, AgentSource) else {}
        )
        episode_tools = EpisodeTools(harness_tools, workspace)
        if problem is None:
            env = self._task_envs.environment(spec.source, spec.task, spec.bundle)
            return HarnessEnv(
                GymAgentEnv(env, isinstance(source, EnvSource)), tool_format, episode_tools
            )
        decode = self._chat.plain_text if self._chat else None
        transcript = Transcript(self.graders[spec.source], spec, problem, workspace, decode)
        if not isinstance(source, AgentSource):
            return HarnessEnv(
                ProblemEnv(problem, transcript), tool_format, episode_tools, transcript
            )
        from rollouts.agent.gateway.env import OutsideAgentEnv

        name = f"{self._run_id}-{spec.trajectory}"
        return OutsideAgentEnv(
            self._launcher(spec.source, source), self._config, name, tool_format, transcript
        )

    def sandboxes(self) -> Sandboxes:
        config = self._config.sandbox
        self._sandboxes = self._sandboxes or open_sandboxes(
            config, self._run_id, hidden=self._hidden
        )
        return self._sandboxes

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            parts = (
                self._task_envs,
                self._sandboxes,
                self.grading,
                self._gateway,
                *self.graders.values(),
            )
            for each in (*parts, *self.harness_tools.values()):
                if each:
                    stack.push_async_callback(each.close)

    def _launcher(self, number: int, source: AgentSource) -> "AgentLauncher":
        from rollouts.agent.gateway.confinement import Confinement
        from rollouts.agent.gateway.process import AgentLauncher
        from rollouts.agent.gateway.server import Gateway

        if number not in self._launchers:
            sandbox = self._config.sandbox
            self._gateway = self._gateway or Gateway(self._config.gateway.host)
            confinement = (
                Confinement(source.agent, sandbox, self._hidden) if source.confined else None
            )
            self._launchers[number] = AgentLauncher(source, self._gateway, confinement)
        return self._launchers[number]

    def _workspace(self, spec: EpisodeSpec, files: Mapping[str, bytes]) -> Workspace:
        return Workspace(self.sandboxes, f"t{spec.trajectory}", files, spec.workspace)
