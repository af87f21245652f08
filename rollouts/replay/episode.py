"""Plays a stored episode's actions against a fresh environment."""

import asyncio
from itertools import zip_longest
from typing import Any

from rollouts.config import Config
from rollouts.envs.catalog import Catalog, bundle_of
from rollouts.envs.protocol import EnvError, Environment, Task
from rollouts.envs.sources import check_classes
from rollouts.errors import InputError, RunError
from rollouts.replay.lookup import find_row
from rollouts.store.reader import open_run
from rollouts.store.run_dir import RunDir
from rollouts.stored_config import located, stored_config

CHANGEABLE = ("tasks.*.env", "tasks.*.isolate", "env.timeout_s")


def replay_episode(run_dir: RunDir, name: str, overrides: list[str]) -> int:
    """Returns its number of turns, or raises `RunError` at the first thing that differs."""
    with open_run(run_dir) as database:
        row = find_row(run_dir, database, name, "--episode")
        with database.view() as view:
            config = located(stored_config(view, overrides, CHANGEABLE), view, run_dir)
    if not row["messages"]:
        raise InputError(f"--episode {name}: it has no observation yet. Name another.")
    asyncio.run(_play(config, run_dir, row))
    return int(row["turns"])


async def _play(config: Config, run_dir: RunDir, row: dict[str, Any]) -> None:
    await check_classes(config)
    source = [each.name for each in config.tasks].index(row["source"])
    catalog, task = Catalog(config), Task(row["task_id"], row["task"])
    bundle = bundle_of(config.tasks[source], task, run_dir.bundles)
    env = catalog.environment(source, task, bundle.data)
    try:
        await _compare(env, row)
    finally:
        await env.close()
        await catalog.close()


async def _compare(env: Environment, row: dict[str, Any]) -> None:
    texts = [message["content"] for message in row["messages"]]
    for turn, stored in enumerate(texts[::2]):
        what = f"observation {turn} ({f'after turn {turn}' if turn else 'from reset'})"
        try:
            step = await (env.step(texts[2 * turn - 1]) if turn else env.reset(row["env_seed"]))
        except EnvError as error:
            raise RunError(f"{what} does not come: {error}") from error
        if step.observation != stored:
            pairs = enumerate(zip_longest(step.observation, stored))
            place = next(number for number, (now, then) in pairs if now != then)
            near = slice(max(0, place - 30), place + 50)
            raise RunError(
                f"{what} differs at character {place}.\n"
                f"  in the run: {stored[near]!r}\n  now:        {step.observation[near]!r}"
            )
        if turn and step.reward != (reward := row["turn_rewards"][turn - 1]):
            raise RunError(f"turn {turn} earned {reward} in the run, and earns {step.reward} now.")
        ended = turn == row["turns"] and row["stop_reason"] in ("terminated", "truncated")
        if (step.terminated or step.truncated) != ended:
            now, then = ("goes on", "ended") if ended else ("ends", "went on")
            raise RunError(f"the environment now {now} after turn {turn}; in the run it {then}.")
