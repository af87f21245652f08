"""Bounds how long an update waits for the slowest episodes of an evaluation.

Those cannot go on with newer weights, or the evaluation would not be of one version. So they fail,
and the evaluation's result counts them as it counts any failure.
"""

import asyncio
import time

from cluster.context import Dispatch, DriverContext
from rollouts.scheduler.commands import CancelTrajectory
from rollouts.scheduler.events import AttemptFailed

POLL_INTERVAL_S = 0.5


async def bound_evaluation_wait(context: DriverContext, dispatch: Dispatch) -> None:
    coordinator, most_s = context.coordinator, context.config.eval.max_wait_s
    reason = f"an update had waited {most_s:g} s for its evaluation (eval.max_wait_s)"
    since, version = time.monotonic(), coordinator.scheduler.version
    while True:
        await asyncio.sleep(POLL_INTERVAL_S)
        scheduler = coordinator.scheduler
        if not (awaited := scheduler.holding_up_update()) or version != scheduler.version:
            since, version = time.monotonic(), scheduler.version
        elif time.monotonic() - since >= most_s:
            context.progress.say(f"{len(awaited)} episodes are ended, and fail: {reason}")
            dispatch([CancelTrajectory(each.id, reason) for each in awaited])
            failures = [AttemptFailed(each.id, each.attempt, reason, False) for each in awaited]
            dispatch(coordinator.submit(failures))
