"""Runs a Harbor task's `tests/test.sh` on a copy of the workspace, and reads its reward."""

import json
import shlex
from contextlib import suppress
from math import isfinite
from secrets import token_hex

from rollouts.rewards.tests import HiddenTestResult
from rollouts.sandbox.protocol import PathError
from rollouts.sandbox.workspace import Workspace
from rollouts.types.actions import Grade
from rollouts.types.pieces import Grading, GradingProblem
from rollouts.types.problems import HarborTask
from rollouts.types.tasks import FinalError

_SCRIPT = """
mkdir -p /tests /logs/verifier /logs/agent /logs/artifacts && cp -R {own}/. /tests/ &&
  rm -rf {own} /logs/verifier/reward.* && (cd /tests && chmod +x -- {executable}) || exit
env {variables} /tests/test.sh >/logs/verifier/test-stdout.txt 2>&1 </dev/null
tail -c 8000 /logs/verifier/test-stdout.txt
for kind in json txt; do echo; echo {own}; head -c 8000 /logs/verifier/reward.$kind 2>&-; done
exit 0
"""


async def grade_harbor(task: HarborTask, workspace: Workspace) -> Grade:
    """Tests that hang, or leave no reward, earn 0: the policy may have broken them."""
    own = f".tests-{token_hex(16)}"
    script = _SCRIPT.format(
        own=own,
        executable=shlex.join(["test.sh", *(k for k, v in task.tests.items() if v.is_executable)]),
        variables=shlex.join(f"{name}={value}" for name, value in task.test_variables.items()),
    )
    async with workspace.for_grading(with_its_files=True) as sandbox:
        try:
            await sandbox.write({f"{own}/{path}": each.data for path, each in task.tests.items()})
        except PathError as error:
            return _graded({}, f"could not be written: {error}", "")
        done = await sandbox.run(script, timeout_s=task.test_timeout_s)
    if done.limit:
        ending = f"were stopped at their {done.limit} limit"
        return _graded({}, ending, "", GradingProblem.TIMED_OUT if done.limit == "time" else None)
    output, *files = done.output.split(f"\n{own}\n")
    rewards = _rewards(*files) if len(files) == 2 else {}
    if len(rewards) > 1 and "reward" not in rewards:
        raise FinalError(f'no reward: reward.json has {", ".join(rewards)}, and no key "reward"')
    ending = "left a reward" if rewards else "left no reward in /logs/verifier"
    return _graded(rewards, ending, output, None if rewards else GradingProblem.NO_REWARD_FILE)


def _rewards(as_json: str, as_text: str) -> dict[str, float]:
    with suppress(ValueError, TypeError, OverflowError, RecursionError):
        given = json.loads(as_json) if as_json.strip() else as_text
        named = given if isinstance(given, dict) else {"reward": given}
        if all(map(isfinite, (rewards := {k: float(v) for k, v in named.items()}).values())):
            return rewards
    return {}


def _graded(
    rewards: dict[str, float], ending: str, output: str, problem: GradingProblem | None = None
) -> Grade:
    report = HiddenTestResult(False, ending, output).report()
    details = Grading(parts=rewards if len(rewards) > 1 else {}, output=report, problem=problem)
    return Grade(rewards.get("reward", sum(rewards.values())), details=details)
