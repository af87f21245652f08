"""A vLLM or SGLang server as an engine.

No call outlasts a version: a pause aborts them all, and each turn is sent again from the token
that it had reached. So every token's version is known as it arrives, and the server's own labels
only have to agree. A turn finds its cached KV by a cache salt that names the KV's first version.

The server gets no more calls than it can run. The other turns wait here, in the order of rank.
"""

import asyncio
import heapq
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from rollouts.base.errors import InputError, RunError
from rollouts.base.mailbox import Mailbox
from rollouts.base.seeds import derive_seed
from rollouts.config.schema import Config
from rollouts.inference.protocol import (
    FLUSH_INTERVAL_S,
    NOT_FINITE,
    Deliver,
    EngineFacts,
    HandOver,
    Measurement,
    Message,
    Request,
    Rerank,
)
from rollouts.inference.servers.api import (
    WHOLE_DISTRIBUTION,
    Api,
    Description,
    ServerCall,
    StreamChunk,
)
from rollouts.inference.servers.checks import draws_by_position
from rollouts.inference.servers.http import ServerError
from rollouts.inference.servers.meter import ServerMeter
from rollouts.inference.turn import EngineTurn
from rollouts.models.routing import RoutingShape

POLL_INTERVAL_S = 1.0
ABORT_GRACE_S = 5.0
FIRST_RETRY_S = 0.1
MAX_EMPTY_CALLS = 8
"""The limit on a turn's consecutive calls that yield no token. The wait between them doubles."""


@dataclass(eq=False)
class _Running:
    task: asyncio.Task[None] | None = None
    call_id: str | None = None
    has_answered: bool = False


class ServerEngine:
    """`ServerError` from any method means that the server is lost."""

    def __init__(
        self, api: Api, url: str, server: Description, config: Config, salt: str, deliver: Deliver
    ) -> None:
        """`salt` is shared by the servers of one run, and by nothing else."""
        self._name = f"{api.name} at {url}"
        self.facts = EngineFacts(
            f"in {self._name}", server.max_context, f"{api.context_flag} of {url}"
        )
        self.warnings = list(server.warnings)
        self.shares_gpu = False
        """Only a server that shares the trainer's GPU frees its memory, and KV, for an update."""
        self.adapter_link: Path | None = None
        """A path that the server sees. vLLM keeps KV only for adapters that have the same path."""
        self.routing: RoutingShape | None = None
        """Set it to ask for each token's routing."""
        self._uses_lora = bool(config.train.lora_rank)
        self._api, self._salt, self._deliver = api, salt, deliver
        self._max_batch = config.engine.max_batch or server.max_batch
        self._kv_lifetime = config.kv_lifetime
        self._distribution = WHOLE_DISTRIBUTION | config.sampling.distortions
        self._meter = ServerMeter(server.kv_tokens)
        self._turns: dict[str, EngineTurn] = {}
        self._waiting: set[EngineTurn] = set()
        self._running: dict[EngineTurn, _Running] = {}
        self._abandoned: Mailbox[str] = Mailbox()
        self._control_lock = asyncio.Lock()
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._version: int | None = None
        self._paused = True
        self._draws_by_position = False

    async def serve(self) -> None:
        loops = [asyncio.create_task(each()) for each in (self._poll, self._flush, self._abort)]
        for task in loops:
            task.add_done_callback(self._note_failure)
        try:
            raise await asyncio.shield(self._failure)
        finally:
            self._paused = True
            for task in (*loops, *filter(None, (each.task for each in self._running.values()))):
                task.cancel()

    async def accept(self, messages: Sequence[Message]) -> None:
        self._advance()
        for message in messages:
            if isinstance(message, Request):
                new = self._turns[message.stream] = EngineTurn(message)
                new.choose_kv(self._version or 0, self._kv_lifetime)
                self._waiting.add(new)
            elif isinstance(message, Rerank):
                if message.stream in self._turns:
                    self._turns[message.stream].rank = message.rank
            elif turn := self._turns.pop(message.stream, None):
                self._cancel(turn)
                if isinstance(message, HandOver):
                    self._deliver([turn.reply(self._version or 0, handed_over=True)])
        self._start_waiting_turns()

    async def pause(self, free_memory: bool) -> None:
        async with self._control_lock:
            await self._stop_sampling()
            if free_memory and self.shares_gpu:
                await self._api.free_memory(keeps_weights=self._uses_lora)

    async def load(self, folder: Path, version: int) -> None:
        async with self._control_lock:
            await self._stop_sampling()
            await self._load(folder, version)
            self._version = version
            for turn in self._turns.values():
                turn.choose_kv(version, self._kv_lifetime)
            self._advance()
            self._paused = False
            self._start_waiting_turns()

    async def can_load(self, folder: Path) -> bool:
        async with self._control_lock:
            await self._stop_sampling()
            try:
                await self._api.load(folder, f"{self._salt}-trial")
            except ServerError as error:
                if not error.status:
                    raise
                return False
            return True

    async def leave(self) -> None:
        async with self._control_lock:
            if not self.shares_gpu:  # otherwise it may be asleep, and it ends with the run
                await self._api.resume()

    async def measure(self, number: int) -> Measurement:
        self._advance()
        has_place = not self._paused and len(self._running) < self._max_batch
        report = self._meter.report(number, () if self._paused else self._waiting, has_place)
        warnings, self.warnings = tuple(f"{self._name} {each}" for each in self.warnings), []
        return Measurement(report, self._meter.counters, warnings=warnings)

    async def _load(self, folder: Path, version: int) -> None:
        is_first = self._version is None
        try:
            if not (self._uses_lora and version):
                await self._api.load(folder, self._label(version))
            else:
                if link := self.adapter_link:
                    link.unlink(missing_ok=True)
                    link.symlink_to(folder)
                await self._api.load_adapter(link or folder, self._label(version))
        except ServerError as error:
            if not (is_first and error.status):
                raise
            raise InputError(
                f"{self._name} did not load {folder}: {error}. It must see that folder under the "
                "same path, and serve a model of the same shape."
            ) from error
        await self._api.resume()
        if is_first:
            try:
                await self._api.check_logprobs()
            except InputError as error:
                raise InputError(f"{self._name} {error}.") from error
            self._draws_by_position = await draws_by_position(self._api)

    async def _stop_sampling(self) -> None:
        if self._paused and self._version is not None:
            return
        self._advance()
        self._paused = True
        await self._api.pause()
        # A call with no answer yet may have reached the server only after the pause.
        if ending := [e.task for e in self._running.values() if e.task and e.has_answered]:
            _, late = await asyncio.wait(ending, timeout=ABORT_GRACE_S)
            if late:
                self.warnings.append("ignored an abort. What it sampled afterwards is left out.")
        for turn in list(self._running):
            self._cancel(turn)
            self._requeue(turn)
        self._deliver_unsent()

    def _start_waiting_turns(self) -> None:
        places = 0 if self._paused else self._max_batch - len(self._running)
        for turn in heapq.nsmallest(places, self._waiting, key=lambda turn: turn.rank):
            self._waiting.remove(turn)
            running = self._running[turn] = _Running()
            running.task = asyncio.create_task(self._sample(turn, running))
            running.task.add_done_callback(self._note_failure)

    def _cancel(self, turn: EngineTurn) -> None:
        self._waiting.discard(turn)
        if (running := self._running.pop(turn, None)) and running.task:
            running.task.cancel()
            if running.call_id:
                self._abandoned.put(running.call_id)

    async def _sample(self, turn: EngineTurn, running: _Running) -> None:
        """Sample until the turn ends or the engine pauses, retrying any call that ends early."""
        empty_calls = 0
        while not (turn.is_finished or self._paused):
            before, cause = turn.sampled, "its calls end with no token"
            try:
                await self._call(turn, running)
            except ServerError as error:
                if error.status in (400, 413, 422):
                    raise RunError(f"{self._name} refused to sample: {error}") from error
                cause = str(error)
            empty_calls = 0 if turn.sampled > before else empty_calls + 1
            if empty_calls == MAX_EMPTY_CALLS:
                raise ServerError(cause)
            if empty_calls and not self._paused:
                await asyncio.sleep(FIRST_RETRY_S * 2 ** (empty_calls - 1))
        self._advance()
        del self._running[turn]
        self._requeue(turn)
        self._start_waiting_turns()

    def _requeue(self, turn: EngineTurn) -> None:
        if not turn.is_finished:
            self._waiting.add(turn)

    async def _call(self, turn: EngineTurn, running: _Running) -> None:
        request = turn.request
        place = () if self._draws_by_position else (len(turn.tokens),)
        call = ServerCall(
            id=uuid4().hex,
            token_ids=turn.tokens.copy(),
            max_tokens=request.max_tokens - turn.sampled,
            temperature=request.temperature,
            stop_ids=sorted(request.stop_ids),
            seed=derive_seed(request.seed, *place),
            salt=self._label(turn.kv_version),
            distribution=self._distribution | ({"top_p": request.top_p} if request.top_p else {}),
            routing=self.routing,
        )
        running.call_id = call.id
        try:
            async with aclosing(self._api.generate(call)) as chunks:
                async for chunk in chunks:
                    running.has_answered = True
                    self._take(turn, chunk, len(call.token_ids))
                    if turn.is_finished and not chunk.is_last:
                        break  # after the last chunk, reading on keeps the connection for reuse
        finally:
            running.call_id, running.has_answered = None, False

    def _take(self, turn: EngineTurn, chunk: StreamChunk, call_start: int) -> None:
        self._check_labels(chunk.labels)
        if turn.is_finished:
            return
        for token, logprob in chunk.tokens:
            if not logprob > -9999:  # which is how vLLM writes NaN
                raise RunError(NOT_FINITE)
            turn.add(token, logprob)
            self._meter.sampled_tokens += 1
            if turn.is_finished:
                break
        if chunk.routing:
            turn.add_routing(chunk.routing, len(turn.tokens) - call_start)
        if turn.is_finished:
            del self._turns[turn.request.stream]
            self._deliver([turn.reply(self._version or 0)])

    def _check_labels(self, labels: set[str]) -> None:
        if self._version is not None and (others := labels - {self._label(self._version)}):
            raise RunError(
                f"{self._name} has weights that this run did not load, labelled {min(others)!r}. "
                "Give each run servers of its own."
            )

    def _label(self, version: int) -> str:
        return f"{self._salt}-v{version}"

    def _advance(self) -> None:
        self._meter.advance(self._paused, len(self._running), len(self._waiting))

    def _deliver_unsent(self) -> None:
        turns = self._turns.values()
        unsent = [turn for turn in turns if turn.unsent_logprobs or turn.unsent_routing]
        self._deliver([turn.reply(self._version or 0) for turn in unsent])

    def _note_failure(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception) and not self._failure.done():
            self._failure.set_result(error)

    async def _poll(self) -> None:
        while True:
            async with self._control_lock:
                load = await self._api.read_load()
                self._check_labels({load.label})
            self._advance()
            self._meter.note(load)
            await asyncio.sleep(POLL_INTERVAL_S)

    async def _flush(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_INTERVAL_S)
            self._deliver_unsent()

    async def _abort(self) -> None:
        """Abort abandoned calls. Closing the connection does that too, but not via all proxies."""
        while True:
            with suppress(ServerError):
                await self._api.abort(await self._abandoned.take())
