"""Sets the scene of each episode, from what a worker's episodes share."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from rollouts.agent.chat import ChatFormat
from rollouts.agent.scene import Casting, Scene
from rollouts.assignments.catalog import assignment_of, brief_of
from rollouts.assignments.protocol import Premises
from rollouts.config import Config, HarnessConfig
from rollouts.envs.catalog import Catalog, assigned_row, problem_in
from rollouts.harness.dialect import Dialect
from rollouts.harness.kit import Kit
from rollouts.harness.scenes import AssignmentScene, EnvScene, HarnessScene, ProblemScene
from rollouts.harness.toolbox import Toolbox
from rollouts.rewards.grader import Grader, Transcript
from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.protocol import Sandboxes
from rollouts.sandbox.providers import open_sandboxes
from rollouts.sandbox.workspace import Workspace

if TYPE_CHECKING:
    from rollouts.gateway.server import Gateway


class Stage:
    def __init__(self, config: Config, chat: ChatFormat | None, run_id: str) -> None:
        self._config, self._chat, self._run_id = config, chat, run_id
        self._catalog = Catalog(config)
        self.graders = [Grader(config, source) for source in config.tasks]
        harnesses = (HarnessConfig(), *config.harnesses)
        self.toolboxes = {each.name: Toolbox(each, config.env) for each in harnesses}
        self._dialects = {each.name: Dialect(each, chat) for each in harnesses}
        self.grading = GradingSandboxes(config, run_id)
        self._sandboxes: Sandboxes | None = None
        self._gateway: Gateway | None = None

    def scene(self, casting: Casting) -> Scene:
        source, row = self._config.tasks[casting.source], casting.task.row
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
        transcript = Transcript(self.graders[casting.source], row, problem, workspace)
        if not source.agent:
            return HarnessScene(ProblemScene(problem, transcript), dialect, kit, transcript)
        from rollouts.gateway.scene import AgentScene
        from rollouts.gateway.server import Gateway

        self._gateway = self._gateway or Gateway(self._config.gateway.host)
        name = f"{self._run_id}-{casting.trajectory}-{casting.attempt}"
        timeout_s = self._config.env.timeout_s
        return AgentScene(self._gateway, source, name, timeout_s, dialect, transcript)

    def sandboxes(self) -> Sandboxes:
        self._sandboxes = self._sandboxes or open_sandboxes(self._config.sandbox, self._run_id)
        return self._sandboxes

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            parts = (self._catalog, self._sandboxes, self.grading, self._gateway, *self.graders)
            for each in (*parts, *self.toolboxes.values()):
                if each:
                    stack.push_async_callback(each.close)

    def _workspace(self, casting: Casting, files: Mapping[str, bytes]) -> Workspace:
        return Workspace(self.sandboxes, f"t{casting.trajectory}", files, casting.workspace)
