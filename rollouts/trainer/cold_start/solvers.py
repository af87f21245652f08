"""Plays a user's environment with their scripted solver."""

import asyncio
import inspect
import json
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any

from rollouts.base.user_code import describe
from rollouts.config.schema import Config
from rollouts.types.tasks import EnvError, Environment, Exchange, Task

Solver = Callable[[dict[str, Any], list[dict[str, str]]], Any]
"""Maps the task's row and the messages so far to the next action. It may be async."""
MAX_TURNS = 1000
"""Stops a solver that never ends its episode, if the config sets no turn limit."""


async def play(
    solver: Solver, env: Environment, task: Task, seed: int, config: Config
) -> list[Exchange]:
    """Plays one episode. Raises `EnvError` if the solver or the environment fails."""
    exchanges: list[Exchange] = []
    messages: list[dict[str, str]] = []
    turns = config.sampling.max_turns or MAX_TURNS
    try:
        step = await env.reset(seed)
        while len(exchanges) < turns and not (step.terminated or step.truncated):
            messages.append({"role": "user", "content": step.observation})
            action = await _ask(solver, task, messages, config.env.timeout_s)
            messages.append({"role": "assistant", "content": action})
            exchanges.append(Exchange(step.observation, action))
            step = await env.step(action)
    finally:
        await env.close()
    return exchanges


async def _ask(solver: Solver, task: Task, messages: list[dict[str, str]], timeout_s: float) -> str:
    answer: Future[Any] = Future()

    def call() -> None:
        try:
            action = solver(json.loads(task.row), list(map(dict, messages)))
            answer.set_result(asyncio.run(action) if inspect.iscoroutine(action) else action)
        except (Exception, SystemExit) as error:
            answer.set_exception(EnvError(describe("the solver", error)))

    answer.set_running_or_notify_cancel()
    Thread(target=call, daemon=True).start()  # a hung pool thread would block the driver's exit
    try:
        action = await asyncio.wait_for(asyncio.wrap_future(answer), timeout_s)
    except TimeoutError:
        raise EnvError(f"the solver gave no action in {timeout_s:g} s (env.timeout_s)") from None
    if not isinstance(action, str):
        raise EnvError(f"the solver returned {action!r:.80}, and not the text of an action")
    return action
