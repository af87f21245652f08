"""Sets the scene of each episode, from what a worker's episodes share."""

from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from rollouts.agent.chat import ChatFormat
from rollouts.agent.scene import Casting, Scene
from rollouts.config import Config, HarnessConfig
from rollouts.envs.catalog import Catalog, problem_in
from rollouts.harness.dialect import Dialect
from rollouts.harness.scenes import EnvScene, HarnessScene, ProblemScene
from rollouts.harness.toolbox import Toolbox
from rollouts.rewards.grader import Grader, Transcript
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
        self._sandboxes: Sandboxes | None = None
        self._gateway: Gateway | None = None

    def scene(self, casting: Casting) -> Scene:
        source, row = self._config.tasks[casting.source], casting.task.row
        dialect, toolbox = (
            self._dialects[casting.harness.name],
            self.toolboxes[casting.harness.name],
        )
        problem = problem_in(source, casting.task)
        files = problem.files if problem and not source.agent else {}
        workspace = Workspace(self.sandboxes, f"t{casting.trajectory}", files, casting.workspace)
        if problem is None:
            env = self._catalog.environment(casting.source, casting.task, casting.bundle)
            return HarnessScene(EnvScene(env), dialect, toolbox, workspace, None)
        transcript = Transcript(self.graders[casting.source], row, problem, workspace)
        if not source.agent:
            within = ProblemScene(problem, transcript)
            return HarnessScene(within, dialect, toolbox, workspace, transcript)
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
            parts = (self._catalog, self._sandboxes, self._gateway, *self.graders)
            for each in (*parts, *self.toolboxes.values()):
                if each:
                    stack.push_async_callback(each.close)
