"""Makes each episode's `AgentEnv`, from what a worker's episodes share."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rollouts.agent.envs import AssignmentEnv, GymAgentEnv, ProblemEnv
from rollouts.agent.episode import Agent
from rollouts.agent.harness_env import HarnessEnv
from rollouts.agent.protocol import AgentEnv, EpisodeSpec
from rollouts.agent.tools.episode_tools import EpisodeTools
from rollouts.agent.tools.format import ToolFormat
from rollouts.agent.tools.harness_tools import HarnessTools
from rollouts.agent.transcript import Transcript
from rollouts.config.schema import Config, HarnessConfig
from rollouts.config.sources.files import AgentSource, EnvSource, PromptSource, VerifiersSource
from rollouts.envs.assignments.catalog import assignment_of, brief_of
from rollouts.envs.assignments.protocol import AssignmentResources
from rollouts.envs.factory import TaskEnvs
from rollouts.envs.user.environment import UserEnvironment
from rollouts.models.chat import ChatFormat
from rollouts.rewards.grader import Grader
from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.hosts.functions import HostPool
from rollouts.sandbox.protocol import Sandboxes
from rollouts.sandbox.providers import open_sandboxes
from rollouts.sandbox.workspace import Workspace
from rollouts.tasks.problems import problem_of
from rollouts.tasks.rows import assigned_row, problem_in
from rollouts.tasks.task_file import matching_files
from rollouts.types.problems import Image, Problem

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
        places = (
            v
            for n, v in config.task_files.items()
            if not isinstance(config.tasks[n], VerifiersSource)
        )
        self._hidden = [*folders, *(str(e) for one in places for e in matching_files(Path(one)))]
        self._task_envs = TaskEnvs(config, code)
        self.hosts = HostPool(config.env, code)
        self.graders = {
            n: Grader(config, e, self.hosts)
            for n, e in enumerate(config.tasks)
            if isinstance(e, PromptSource)
        }
        harnesses = (HarnessConfig(), *config.harnesses)
        self.harness_tools = {each.name: HarnessTools(each, self.hosts) for each in harnesses}
        self._tool_formats = {each.name: ToolFormat(each, chat) for each in harnesses}
        self.grading = GradingSandboxes(config, run_id)
        self._sandboxes: Sandboxes | None = None
        self._gateway: Gateway | None = None
        self._launchers: dict[int, AgentLauncher] = {}

    def env(self, spec: EpisodeSpec) -> AgentEnv | Agent:
        if not isinstance(source := self._config.tasks[spec.source], AgentSource):
            return self.harness_env(spec)
        from rollouts.agent.gateway.env import OutsideAgent

        problem = problem_of(json.loads(spec.task.row), source)
        transcript = self._transcript(spec, problem, self._workspace(spec, {}, problem.image))
        launcher, name = self._launcher(spec.source, source), f"{self._run_id}-{spec.trajectory}"
        return OutsideAgent(
            launcher, self._config, name, self._tool_formats[spec.harness.name], transcript
        )

    def harness_env(self, spec: EpisodeSpec) -> AgentEnv:
        source, row = self._config.tasks[spec.source], spec.task.row
        tool_format = self._tool_formats[spec.harness.name]
        harness_tools = self.harness_tools[spec.harness.name]
        if assigned := assigned_row(source, spec.task):
            brief = brief_of(assigned, spec.bundle)
            workspace = self._workspace(spec, {k: v.encode() for k, v in brief.files.items()})
            assignment = assignment_of(
                assigned, brief, AssignmentResources(workspace, self.grading)
            )
            episode_tools = EpisodeTools(harness_tools, workspace, row, assignment)
            return HarnessEnv(
                AssignmentEnv(assigned.prompt, assignment), tool_format, episode_tools
            )
        if not (problem := problem_in(source, spec.task)):
            limit = spec.harness.max_result_chars
            env = self._task_envs.environment(spec.source, spec.task, spec.bundle, limit)
            own = env if isinstance(env, UserEnvironment) else None
            tools = EpisodeTools(harness_tools, self._workspace(spec, {}), row, env=own)
            return HarnessEnv(GymAgentEnv(env, isinstance(source, EnvSource)), tool_format, tools)
        files = problem.harbor.files if problem.harbor else {}
        executable = [path for path, each in files.items() if each.is_executable]
        workspace = self._workspace(spec, problem.files, problem.image, executable)
        needs = ["bash"] if problem.harbor and not spec.harness.has_workspace else []
        tools = EpisodeTools(harness_tools, workspace, row, needs=needs)
        transcript = self._transcript(spec, problem, workspace)
        return HarnessEnv(ProblemEnv(problem, transcript), tool_format, tools, transcript)

    def sandboxes(self) -> Sandboxes:
        config = self._config.sandbox
        self._sandboxes = self._sandboxes or open_sandboxes(
            config, self._run_id, hidden=self._hidden
        )
        return self._sandboxes

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            parts = (self._task_envs, self._sandboxes, self.grading, self._gateway, self.hosts)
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
                Confinement(source.command, sandbox, self._hidden) if source.confined else None
            )
            self._launchers[number] = AgentLauncher(source, self._gateway, confinement)
        return self._launchers[number]

    def _transcript(self, spec: EpisodeSpec, problem: Problem, workspace: Workspace) -> Transcript:
        decode = self._chat.plain_text if self._chat else None
        return Transcript(self.graders[spec.source], spec, problem, workspace, decode)

    def _workspace(
        self,
        spec: EpisodeSpec,
        files: Mapping[str, bytes],
        image: Image | None = None,
        executable: Sequence[str] = (),
    ) -> Workspace:
        owner = f"t{spec.trajectory}"
        return Workspace(self.sandboxes, owner, files, spec.workspace, image, executable)
