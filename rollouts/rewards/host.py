"""Calls a reward function in its host process."""

import inspect
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from rollouts.base.user_code import describe
from rollouts.rewards.conventions import RewardFunction, Submission
from rollouts.sandbox.hosts.function_host import serve_function
from rollouts.sandbox.hosts.wire import HostResult
from rollouts.types.messages import as_text


class _Reward:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = RewardFunction(function)
        self.facts: dict[str, Any] = {"takes_batches": self._function.takes_batches, "text": ""}
        with suppress(OSError, TypeError):
            self.facts["text"] = inspect.getsource(function)
        self._counts: dict[int, int] = {}

    def begin(self, call: int, payload: str) -> Any:
        batch = msgspec.json.decode(payload, type=list[Submission])
        self._counts[call] = len(batch)
        return self._function.call(batch)

    def returned(self, call: int, value: Any) -> HostResult:
        try:
            scores = self._function.scores(value, self._counts.pop(call))
            return HostResult(call, value=msgspec.json.encode(scores).decode())
        except (TypeError, ValueError, OverflowError) as error:
            return HostResult(call, error=as_text(str(error)))

    def raised(self, call: int, error: BaseException) -> HostResult:
        self._counts.pop(call, None)
        return HostResult(call, error=as_text(describe("the function", error)))


def serve_reward(channel: socket.socket, name: str) -> None:
    serve_function(channel, name, _Reward)
