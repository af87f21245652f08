"""Detects an environment that ignores its seed, and so would be rebuilt in another state."""

import json
import time
from contextlib import suppress

from rollouts.envs.user.environment import EnvHosts
from rollouts.sandbox.hosts.process import HostProcess
from rollouts.sandbox.hosts.wire import Act, Close, Inspect, Open
from rollouts.types.tasks import EnvError

TRIALS = 12
ENOUGH_S = 10.0
"""After this many seconds, the check stops as soon as three trials are done."""
_ACTIONS = ("7", "I do not know.")


async def seed_problem(hosts: EnvHosts, row: str) -> str | None:
    """Plays one seed several times, once in a second process where set order differs."""
    began = time.monotonic()
    async with hosts.quarantine() as host, hosts.quarantine() as other:
        first = await _trial(host, 0, row)
        for number in range(1, TRIALS):
            trial = await _trial(other if number == 1 else host, number, row)
            for name, seen in first.items():
                is_comparable = number > 1 or not str(seen).startswith("object ")
                if is_comparable and trial.get(name) != seen:
                    return (
                        f"the environment ignores its seed: {name} differed between two episodes "
                        "with the same one. Siblings would get different tasks, and a rebuilt "
                        "episode another state. In reset, draw from random.Random(seed), and not "
                        "from a set."
                    )
            if number > 1 and time.monotonic() > began + ENOUGH_S:
                break
    return None


async def _trial(host: HostProcess, instance: int, row: str) -> dict[str, object]:
    step = (await host.call(instance, Open(row, 0))).step
    seen: dict[str, object] = {"its first observation": step.observation}
    with suppress(EnvError):  # the environment may refuse these actions
        checksums = json.loads((await host.call(instance, Inspect())).value)
        seen |= {f"self.{name}": each for name, each in checksums.items()}
        for action in _ACTIONS if step.snapshot is None else ():  # a snapshot spares it a replay
            step = (await host.call(instance, Act(action))).step
            seen[f"its answer to {action!r}"] = step.observation, step.reward
            if step.terminated or step.truncated:
                break
    with suppress(EnvError):
        await host.call(instance, Close())
    return seen
