"""Ends an outside agent, and grades what it has left."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from rollouts.agent.gateway.process import AgentProcess
from rollouts.agent.gateway.server import PendingRequest
from rollouts.agent.gateway.wire import ChatResponse
from rollouts.agent.transcript import Transcript
from rollouts.sandbox.protocol import PathError
from rollouts.types.actions import Grade
from rollouts.types.messages import Message
from rollouts.types.pieces import Grading, GradingProblem

MAX_EMPTY_REPLIES = 1000


async def let_finish(
    agent: AgentProcess, held: Sequence[PendingRequest], timeout_s: float
) -> float:
    """Gives empty replies to the `held` requests, and to all that follow, until the agent exits.

    Returns what it has paid for those, if it pays for every reply. That must not count, or
    reaching a limit would be a way to earn. The rate is the median over the rounds of replies,
    since the last round also has whatever it pays at its end.
    """
    rates, replies = list[float](), 0
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while held and replies < MAX_EMPTY_REPLIES:
                before = agent.reward() or 0.0
                for number, asked in enumerate(held, replies):
                    empty = ChatResponse(f"none_{number}", Message("assistant", ""), "length", 0, 0)
                    asked.answer.set_result(empty)
                count, held = len(held), await _next_request(agent)
                rates.append(((agent.reward() or 0.0) - before) / count)
                replies += count
    await agent.kill()
    return sorted(rates, key=abs)[(len(rates) - 1) // 2] * replies if rates[1:] else 0.0


async def agent_grade(
    agent: AgentProcess, transcript: Transcript, paid: float | None, max_bytes: int
) -> Grade:
    """The source's other rewards. Hidden tests and the judge get a copy of the agent's files.

    `paid` is the agent's own reward, if it grades itself.
    """
    problem, workspace = transcript.problem, transcript.workspace
    if problem.deliverables or (problem.tests and problem.tests.is_on_workspace):
        try:
            files = await asyncio.to_thread(agent.files, max_bytes)
            await (await workspace.sandbox()).write(files)
        except PathError as error:
            workspace.fault = f"the agent's files cannot be copied ({error})"
    grade = await transcript.grade()
    details, has_written = grade.details or Grading(), bool(agent.reward_text().strip())
    if "agent" in details.parts:
        details = replace(details, parts=details.parts | {"agent": paid or 0.0})
    if has_written == (paid is None):
        fault = GradingProblem.IGNORED if has_written else GradingProblem.UNPAID
        details = replace(details, problem=details.problem or fault)
    return replace(grade, details=details)


async def _next_request(agent: AgentProcess) -> list[PendingRequest]:
    """None, once the agent has exited."""
    asking = asyncio.ensure_future(agent.endpoint.asked.get())
    either: list[asyncio.Future[Any]] = [asking, agent.exited]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        asking.cancel()
    return [] if agent.exited.done() else [asking.result()]
