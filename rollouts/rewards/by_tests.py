"""The built-in reward that runs a row's hidden tests on the reply's code, or on the workspace."""

from rollouts.config.schema import Config
from rollouts.config.sources.files import PromptSource
from rollouts.rewards.harbor_tests import grade_harbor
from rollouts.rewards.protocol import Attempt, BuiltInReward
from rollouts.rewards.requirements import (
    MissingDependency,
    MissingDependencyError,
    explains,
    may_lack_dependency,
    missing_dependencies,
)
from rollouts.rewards.tests import HiddenTestResult, has_closed_code, run_tests
from rollouts.sandbox.hosts.functions import HostPool
from rollouts.sandbox.providers import provider_problem
from rollouts.sandbox.workspace import Workspace
from rollouts.types.actions import Grade
from rollouts.types.pieces import Grading, GradingProblem
from rollouts.types.problems import Problem, ProgramTests


class HiddenTests(BuiltInReward):
    def __init__(self, config: Config, source: PromptSource, pool: HostPool) -> None:
        super().__init__(config, source, pool)
        self._missing: dict[int, list[MissingDependency]] = {}  # by the hash of a row

    @classmethod
    def flaw(cls, config: Config, source: PromptSource, problem: Problem) -> str | None:
        if problem.harbor:
            return (lack := provider_problem(config.sandbox)) and f"needs a sandbox: {lack[:-1]}"
        if not (tests := problem.tests):
            return "has no tests: neither test, test_list nor test_command"
        if flaw := tests.flaw():
            return flaw
        if tests.is_on_workspace and not config.has_workspace(source):
            return (
                "is graded on its workspace, which the model cannot change. Give each of its "
                'harnesses a tool such as "bash"'
            )
        cases = tests.cases if isinstance(tests, ProgramTests) else ()
        if any(len(output.encode()) > config.sandbox.output_bytes for _, output in cases):
            return "has an output that no program may print. Raise sandbox.output_bytes"
        if missing := provider_problem(config.sandbox):
            return f"has tests, which need a sandbox: {missing.removesuffix('.')}"
        return None

    async def grade(self, attempt: Attempt) -> Grade:
        if attempt.problem.harbor:
            return await grade_harbor(attempt.problem.harbor, attempt.workspace)
        result = await self._run(attempt)
        if may_lack_dependency(result):
            if (row := hash(attempt.submission.row)) not in self._missing:
                self._missing[row], _ = await self.try_untouched(attempt.problem, attempt.workspace)
            for each in (each for each in self._missing[row] if explains(each, result)):
                raise MissingDependencyError(f"no reward: {each}")
        problem = GradingProblem.TIMED_OUT if result.has_timed_out else None
        details = Grading(output=result.report(), problem=problem)
        return Grade(float(result.has_passed), details=details)

    async def try_untouched(
        self, problem: Problem, workspace: Workspace
    ) -> tuple[list[MissingDependency], HiddenTestResult]:
        """Runs the tests on the initial workspace. Returns missing dependencies and the result."""
        prompts = "\n".join(each.system for each in self.config.harnesses_of(self.source))
        async with workspace.untouched(problem.files) as sandbox:
            return await missing_dependencies(problem, prompts, sandbox, self.config.sandbox)

    async def _run(self, attempt: Attempt) -> HiddenTestResult:
        tests, reply, workspace = attempt.problem.tests, attempt.reply, attempt.workspace
        assert tests, "its file was checked"
        if reply.is_cut and not (tests.is_on_workspace or has_closed_code(reply.said)):
            return HiddenTestResult(False, "were not run, as the reply was cut inside its code")
        if tests.is_on_workspace and workspace.fault:
            return HiddenTestResult(False, f"were not run: {workspace.fault}")
        async with workspace.for_grading(tests.is_on_workspace) as sandbox:
            return await run_tests(attempt.problem, reply.said, sandbox, self.config.sandbox)
