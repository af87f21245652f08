"""Finds an environment that ignores its seed, and so would be rebuilt with another state."""

import json
import time
from contextlib import suppress

from rollouts.envs.user.environment import EnvHosts
from rollouts.sandbox.hosts.process import HostProcess
from rollouts.sandbox.hosts.wire import Act, Close, Inspect, Open
from rollouts.types.tasks import EnvError

TRIALS = 12
ENOUGH_S = 10.0
"""After this long, two trials will do."""
_ACTIONS = ("7", "I do not know.")


async def seed_problem(hosts: EnvHosts, row: str) -> str | None:
    """One with `snapshot` and `restore` is rebuilt from those, so only its prompt must agree."""
    trials, began = [], time.monotonic()
    async with hosts.quarantine() as host:
        for number in range(TRIALS):
            trials.append(await _trial(host, number, row))
            if differing := [
                e for e in trials[0] | trials[-1] if trials[0].get(e) != trials[-1].get(e)
            ]:
                return (
                    f"the environment ignores its seed: {differing[0]} differed between two "
                    "episodes with the same one. Siblings would get different tasks, and a "
                    "rebuilt episode another state. In reset, draw from random.Random(seed)."
                )
            if number and time.monotonic() > began + ENOUGH_S:
                break
    return None


async def _trial(host: HostProcess, instance: int, row: str) -> dict[str, object]:
    step = (await host.call(instance, Open(row, 0))).step
    seen: dict[str, object] = {"its first observation": step.observation}
    with suppress(EnvError):  # it may refuse such actions
        if step.snapshot is None:
            checksums = json.loads((await host.call(instance, Inspect())).value)
            seen |= {f"self.{name}": each for name, each in checksums.items()}
            for action in _ACTIONS:
                step = (await host.call(instance, Act(action))).step
                seen[f"its answer to {action!r}"] = step.observation, step.reward
                if step.terminated or step.truncated:
                    break
    with suppress(EnvError):
        await host.call(instance, Close())
    return seen
