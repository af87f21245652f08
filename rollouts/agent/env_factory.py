"""Sets the scene of each episode, from what a worker's episodes share."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, NamedTuple

from rollouts.agent.envs import AssignmentScene, EnvScene, HarnessScene, ProblemScene
from rollouts.agent.protocol import Casting, Scene
from rollouts.agent.tools.episode_tools import Kit
from rollouts.agent.tools.format import Dialect
from rollouts.agent.tools.harness_tools import Toolbox
from rollouts.agent.transcript import Transcript
from rollouts.config.schema import Config, HarnessConfig
from rollouts.envs.assignments.catalog import assignment_of, brief_of
from rollouts.envs.assignments.protocol import Premises
from rollouts.envs.factory import Catalog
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
    """The texts of the files that give rewards, by path, as the run read them."""
    folders: Sequence[str] = ()
    """The run's own, which nothing that the model drives may see."""


class Stage:
    def __init__(
        self, config: Config, chat: ChatFormat | None, run_id: str, files: RunFiles | None = None
    ) -> None:
        self._config, self._chat, self._run_id = config, chat, run_id
        code, folders = files or RunFiles()
        self._hidden = [*folders, *(each.file for each in config.tasks if each.file)]
        self._catalog = Catalog(config, code)
        self.graders = [Grader(config, source, code) for source in config.tasks]
        harnesses = (HarnessConfig(), *config.harnesses)
        self.toolboxes = {each.name: Toolbox(each, config.env) for each in harnesses}
        self._dialects = {each.name: Dialect(each, chat) for each in harnesses}
        self.grading = GradingSandboxes(config, run_id)
        self._sandboxes: Sandboxes | None = None
        self._gateway: Gateway | None = None
        self._launchers: dict[int, AgentLauncher] = {}

    def scene(self, casting: Casting) -> Scene:
        source = self._config.tasks[casting.source]
        dialect = self._dialects[casting.harness.name]
        toolbox = self.toolboxes[casting.harness.name]
        if assigned := assigned_row(source, casting.task):
            brief = brief_of(assigned, casting.bundle)
            workspace = self._workspace(casting, {k: v.encode() for k, v in brief.files.items()})
            assignment = assignment_of(assigned, brief, Premises(workspace, self.grading))
            kit = Kit(toolbox, workspace, assignment)
            return HarnessScene(AssignmentScene(assigned.prompt, assignment), dialect, kit)
        problem = problem_in(source, casting.task)
        workspace = self._workspace(casting, problem.files if problem and not source.agent else {})
        kit = Kit(toolbox, workspace)
        if problem is None:
            env = self._catalog.environment(casting.source, casting.task, casting.bundle)
            return HarnessScene(EnvScene(env, bool(source.env)), dialect, kit)
        decode = self._chat.plain_text if self._chat else None
        transcript = Transcript(self.graders[casting.source], casting, problem, workspace, decode)
        if not source.agent:
            return HarnessScene(ProblemScene(problem, transcript), dialect, kit, transcript)
        from rollouts.agent.gateway.env import AgentScene

        name = f"{self._run_id}-{casting.trajectory}"
        return AgentScene(self._launcher(casting.source), self._config, name, dialect, transcript)

    def sandboxes(self) -> Sandboxes:
        config = self._config.sandbox
        self._sandboxes = self._sandboxes or open_sandboxes(
            config, self._run_id, hidden=self._hidden
        )
        return self._sandboxes

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            parts = (self._catalog, self._sandboxes, self.grading, self._gateway, *self.graders)
            for each in (*parts, *self.toolboxes.values()):
                if each:
                    stack.push_async_callback(each.close)

    def _launcher(self, number: int) -> "AgentLauncher":
        from rollouts.agent.gateway.confinement import Confinement
        from rollouts.agent.gateway.process import AgentLauncher
        from rollouts.agent.gateway.server import Gateway

        if number not in self._launchers:
            source, sandbox = self._config.tasks[number], self._config.sandbox
            self._gateway = self._gateway or Gateway(self._config.gateway.host)
            confinement = (
                Confinement(source.agent, sandbox, self._hidden) if source.confined else None
            )
            self._launchers[number] = AgentLauncher(source, self._gateway, confinement)
        return self._launchers[number]

    def _workspace(self, casting: Casting, files: Mapping[str, bytes]) -> Workspace:
        return Workspace(self.sandboxes, f"t{casting.trajectory}", files, casting.workspace)
