"""Plays a user's environment with their scripted solver."""

import asyncio
import inspect
import json
from collections.abc import Callable
from typing import Any

from rollouts.envs.protocol import EnvError, Environment, Exchange, Task
from rollouts.user_code import describe

Solver = Callable[[dict[str, Any], list[dict[str, str]]], Any]
"""From the task's row and the messages so far, to the next action. It may be async."""


async def play(
    solver: Solver, env: Environment, task: Task, seed: int, max_turns: int
) -> list[Exchange]:
    """Raises `EnvError` if either of them fails."""
    exchanges: list[Exchange] = []
    messages: list[dict[str, str]] = []
    try:
        step = await env.reset(seed)
        while len(exchanges) < max_turns and not (step.terminated or step.truncated):
            messages.append({"role": "user", "content": step.observation})
            action = await _ask(solver, task, messages)
            messages.append({"role": "assistant", "content": action})
            exchanges.append(Exchange(step.observation, action))
            step = await env.step(action)
    finally:
        await env.close()
    return exchanges


async def _ask(solver: Solver, task: Task, messages: list[dict[str, str]]) -> str:
    try:
        action = await asyncio.to_thread(solver, json.loads(task.row), list(map(dict, messages)))
        action = await action if inspect.isawaitable(action) else action
    except (Exception, SystemExit) as error:
        raise EnvError(describe("the solver", error)) from error
    if not isinstance(action, str):
        raise EnvError(f"the solver returned {action!r:.80}, and not the text of an action")
    return action
