"""Calls the methods of a user's environment, and checks what they return.

An instance's sync methods all run on one thread. So one that waits holds up no other instance,
and objects that belong to a thread, such as SQLite connections, keep working.
"""

import asyncio
import inspect
import json
import math
import os
import pickle
import re
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from datetime import date
from functools import partial
from hashlib import sha256
from numbers import Integral
from tempfile import TemporaryDirectory
from typing import Any
from uuid import UUID

from msgspec.structs import replace

from rollouts.base.tool_arguments import ArgumentError, converted, error_result, schema_of, unbound
from rollouts.base.user_code import describe
from rollouts.sandbox.hosts.wire import Open
from rollouts.types.messages import Call, as_result, as_text
from rollouts.types.tasks import EnvError, Step
from rollouts.types.tool_schemas import function_tool

KEPT_CHARS = 2000


class Instance:
    def __init__(self, kind: type, thread: Executor) -> None:
        self._kind = kind
        self._thread = thread
        self._env: Any = None
        self._functions: dict[str, Callable[..., Any]] = {}

    async def open(self, request: Open) -> Step:
        self._max_chars = request.max_chars
        self._env = await self._call("__init__", self._kind, json.loads(request.row))
        returned = await self._call("reset", self._env.reset, seed=request.seed)
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise EnvError(f"reset must return (observation, info), not {returned!r:.80}")
        if request.snapshot is not None:
            await self._call("restore", self._env.restore, request.snapshot)
        info = returned[1] if isinstance(returned[1], dict) else {}
        if not isinstance(system := info.get("system") or "", str):
            raise EnvError(f'info["system"] must be text, not {system!r:.80}')
        own = {"system": as_text(system), "tools": self._schemas(info.get("tools") or ())}
        return replace(self._as_step("reset", returned[0]), max_turn_tokens=_limit(info), **own)

    async def call(self, call: Call) -> Step:
        """A function's exception is shown to the model. One from `call_tool` fails the attempt."""
        arguments = json.loads(call.arguments)
        if function := self._functions.get(call.name):
            try:
                typed = converted(unbound(function), arguments)
                returned = await self._call(call.name, function, **typed)
            except (ArgumentError, EnvError) as error:
                returned = error_result(error.__cause__ if isinstance(error, EnvError) else error)
        else:
            returned = await self._call("call_tool", self._env.call_tool, call.name, arguments)
        is_triple = isinstance(returned, tuple) and len(returned) == 3
        result, reward, terminated = returned if is_triple else (returned, 0.0, False)
        return Step(as_result(result), _reward(reward, call.name), bool(terminated))

    async def step(self, action: str) -> Step:
        returned = await self._call("step", self._env.step, action)
        if not (isinstance(returned, tuple | list) and len(returned) == 5):
            raise EnvError(
                "step must return (observation, reward, terminated, truncated, info), "
                f"not {returned!r:.80}"
            )
        observation, reward, terminated, truncated, info = returned
        if observation is None and (terminated or truncated):
            observation = ""
        step = self._as_step("step", observation)
        ends = {"terminated": bool(terminated), "truncated": bool(truncated)}
        return replace(step, reward=_reward(reward), max_turn_tokens=_limit(info), **ends)

    async def snapshot(self) -> bytes | None:
        if not hasattr(self._env, "snapshot"):
            return None
        state = await self._call("snapshot", self._env.snapshot)
        if not isinstance(state, bytes | bytearray | memoryview):
            raise EnvError(f"snapshot must return bytes, not {type(state).__name__}")
        return bytes(state)

    def checksums(self) -> dict[str, str]:
        """Hashes each attribute, except times, paths, ids and values that cannot be pickled."""
        slots = (
            each for kind in type(self._env).__mro__ for each in getattr(kind, "__slots__", ())
        )
        found = {}
        for name in (*getattr(self._env, "__dict__", ()), *slots):
            with suppress(Exception):
                if not _is_incidental(value := getattr(self._env, name)):
                    kind = "value" if isinstance(value, str | int | float) else "object"
                    found[name] = f"{kind} {sha256(pickle.dumps(value)).hexdigest()}"
        return found

    async def close(self) -> None:
        try:
            if hasattr(self._env, "close"):
                await self._call("close", self._env.close)
        finally:
            self._thread.shutdown(wait=False)

    def _schemas(self, tools: Any) -> str:
        try:
            schemas = [
                schema_of(unbound(each)) if callable(each) else function_tool(each["function"])
                for each in tools
            ]
            names = [each["function"]["name"] for each in schemas]
            text = json.dumps(schemas) if schemas else ""
        except (TypeError, KeyError, NameError, ValueError) as error:
            raise EnvError(
                f'info["tools"] must list functions, or OpenAI\'s schemas ({error!r:.200})'
            ) from error
        self._functions = {k: e for k, e in zip(names, tools, strict=True) if callable(e)}
        if not all(map(callable, tools)) and not hasattr(self._env, "call_tool"):
            raise EnvError(
                "an environment that lists schemas needs call_tool(self, name, arguments)"
            )
        return text

    def _as_step(self, method: str, observation: object) -> Step:
        """Checks an observation. If no context could hold it, only its start is sent back."""
        if not isinstance(observation, str):
            raise EnvError(
                f"{method} must give its observation as str, not {type(observation).__name__}"
            )
        if len(observation) <= self._max_chars:
            return Step(as_text(observation), 0.0)
        start = f"{observation[:KEPT_CHARS]}\n({len(observation):,} characters in all.)"
        return Step(as_text(start), 0.0, is_too_long=True)

    async def _call(self, name: str, method: Any, /, *args: object, **keywords: object) -> Any:
        call = partial(_guarded, name, partial(method, *args, **keywords))
        if inspect.iscoroutinefunction(method):
            returned = call()
        else:
            returned = await asyncio.get_running_loop().run_in_executor(self._thread, call)
        if not inspect.isawaitable(returned):
            return returned
        try:
            return await returned
        except BaseException as error:  # sys.exit() in a hook ends its attempt, not the host
            raise EnvError(describe(name, error)) from error


def _is_incidental(value: object) -> bool:
    if isinstance(value, float | int):
        clocks = (time.time(), time.monotonic()) if isinstance(value, float) else (time.time(),)
        return any(abs(value / unit - now) < 600 < now for now in clocks for unit in (1, 1e3, 1e9))
    is_name = isinstance(value, str) and re.fullmatch(r"/.*|.*[0-9a-f-]{32}", value)
    return bool(is_name) or isinstance(value, os.PathLike | date | UUID | TemporaryDirectory)


def _guarded(name: str, call: partial[Any]) -> Any:
    try:
        return call()
    except BaseException as error:
        raise EnvError(describe(name, error)) from error


def _limit(info: object) -> int | None:
    limit = info.get("max_turn_tokens") if isinstance(info, dict) else None
    if limit is None:
        return None
    if not (isinstance(limit, Integral) and 1 <= int(limit) < 2**63):
        raise EnvError(f'info["max_turn_tokens"] must be a count from 1, not {limit!r:.80}')
    return int(limit)


def _reward(value: Any, method: str = "step") -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise EnvError(f"{method} must give a finite number as its reward, not {value!r:.80}")
    return float(value)
