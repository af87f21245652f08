"""The embedded engine, as synchronous steps. It can stop between any two tokens.

A reply's log-probabilities are those of the distribution that its tokens were drawn from, and its
version is that of the weights which drew them.
"""

import time
from copy import copy
from pathlib import Path

import torch

from rollouts.config import Config
from rollouts.engines.embedded.batcher import Batcher, DeviceTurn
from rollouts.engines.embedded.distortions import distorted
from rollouts.engines.embedded.meter import Meter
from rollouts.engines.embedded.probe import probed
from rollouts.engines.embedded.runner import Runner
from rollouts.engines.embedded.sampler import sample
from rollouts.engines.embedded.spans import Span
from rollouts.engines.protocol import (
    EngineFacts,
    Forget,
    HandOver,
    Measurement,
    Message,
    Reply,
    Request,
    Rerank,
)
from rollouts.errors import InputError
from rollouts.kv.device import DevicePool
from rollouts.kv.external import ExternalKv
from rollouts.kv.forecast import Forecast
from rollouts.kv.keys import BLOCK_TOKENS
from rollouts.kv.prefixes import PrefixCache
from rollouts.models.loading import chosen_dtype, give_back_memory, load_model

PREFILL_TOKENS = {"cpu": 512, "cuda": 8192}
PREFETCHED_CALLS = 16


class EmbeddedEngine:
    def __init__(
        self, folder: Path, config: Config, external: ExternalKv, device: torch.device
    ) -> None:
        self._device, self._dtype = device, chosen_dtype(config.engine.dtype, device)
        model = load_model(folder, device, self._dtype)
        runner, shape = probed(model)
        self._runner: Runner | None = runner
        self._sampling = config.sampling
        self._pool = DevicePool(shape, config.kv.device_bytes, device)
        has_pool = config.kv.host_bytes + config.kv.disk_bytes > 0
        self._cache = PrefixCache(self._pool, external, writes_back=has_pool)
        if not self._cache.capacity_tokens:
            raise InputError(
                f"kv.device_bytes: {BLOCK_TOKENS} tokens of this model's KV take "
                f"{(1 + shape.state_pages) * shape.block_bytes} bytes. "
                "Raise it to hold at least one whole context."
            )
        self.facts = EngineFacts(
            f"on {device.type} in {str(self._dtype).removeprefix('torch.')}, "
            f"with {torch.get_num_threads()} threads",
            self._cache.capacity_tokens,
            "kv.device_bytes",
            getattr(model.config, "max_position_embeddings", None),
            shape.block_bytes // BLOCK_TOKENS,
        )
        self._batcher = Batcher(
            self._cache, config.engine.embedded_batch, PREFILL_TOKENS[device.type]
        )
        self._meter = Meter(self._batcher, self._cache, self.facts.token_bytes)
        self._forecast = Forecast()
        self._kv_lifetime = config.kv_lifetime
        self._version = 0
        self._paused = False
        self.counters = self._cache.counters

    @property
    def busy(self) -> bool:
        return bool(self._batcher.turns) and not self._paused

    def accept(self, message: Message) -> list[Reply]:
        self._meter.advance(self._paused)
        stream, turn = message.stream, self._batcher.turns.get(message.stream)
        match message:
            case Request():
                if len(message.token_ids) + message.max_tokens > self.facts.capacity_tokens:
                    raise ValueError(f"{stream} could never fit in the device pool")
                turn = self._batcher.turns[stream] = DeviceTurn(message)
                turn.choose_kv(self._version, self._kv_lifetime)
                self._forecast.wait_ended(stream, time.monotonic())
            case Rerank() if turn:
                turn.rank = message.rank
            case Forget():
                self._remove(stream)
                self._cache.forget(stream)
            case HandOver():
                self._remove(stream)
                self._cache.hand_over(stream)
                return [turn.reply(self._version, handed_over=True)] if turn else []
        return []

    def measure(self, number: int) -> Measurement:
        report = self._meter.report(number, self._paused)
        return Measurement(report, copy(self.counters), copy(self._meter.step_times))

    def step(self) -> list[Reply]:
        """One forward pass. Returns the last replies of the turns that it finished."""
        chunks = self._batcher.plan() if self.busy else []
        self.prefetch()
        if not chunks:
            return []
        spans = [
            Span(
                turn.tokens[own.length : end],
                own.length,
                own.blocks,
                own.state,
                end == len(turn.tokens),
            )
            for turn, own, end in chunks
        ]
        turns = [turn for turn, _, end in chunks if end == len(turn.tokens)]
        assert self._runner, "it has weights whenever it is not paused"
        logits = self._runner.logits(self._pool, spans)
        drawn = sample(distorted(logits, turns, self._sampling), turns)
        self._meter.count_step(chunks)
        for turn, prefix, end in chunks:
            start, prefix.length = prefix.length, end
            if start < turn.shared_tokens <= end:
                self._cache.publish(prefix, turn.tokens, turn.shared_tokens)
        for turn, (token, logprob) in zip(turns, drawn, strict=True):
            turn.add(token, logprob)
        finished = [turn for turn in turns if turn.is_finished]
        for turn in finished:
            self._batcher.remove(turn.request.stream)
            self._forecast.wait_began(turn.request.stream, time.monotonic())
        return [turn.reply(self._version) for turn in finished]

    def prefetch(self) -> None:
        """Begin to fetch the KV of the turns that are next, and of tool calls that are due."""
        if not self._paused:
            due = self._forecast.due(time.monotonic())[:PREFETCHED_CALLS]
            self._cache.prefetch([*self._batcher.next_streams(), *due])

    def flush(self) -> list[Reply]:
        """What unfinished turns have sampled since their last reply."""
        turns = self._batcher.turns.values()
        return [turn.reply(self._version) for turn in turns if turn.unsent_logprobs]

    def pause(self, free_memory: bool) -> list[Reply]:
        """Stop until the next version is loaded. Returns what was sampled up to here."""
        self._meter.advance(self._paused)
        self._paused = True
        for turn in self._batcher.turns.values():
            self._batcher.suspend(turn)
        if free_memory:
            self._expire(self._version + 1)
            self._runner = None  # `load` brings the next weights
            self._cache.vacate()
            give_back_memory()
        return self.flush()

    def load(self, folder: Path, version: int) -> list[Reply]:
        """Go on with other weights. Returns what the old ones had sampled."""
        replies = self.pause(free_memory=False)
        self._version = version
        self._expire(version)
        self._cache.prefetch(self._batcher.next_streams())
        self._runner = None  # first, so that two copies are never on the device
        self._runner = Runner(load_model(folder, self._device, self._dtype))
        for turn in self._batcher.turns.values():
            turn.choose_kv(version, self._kv_lifetime)
        self._meter.advance(paused=True)
        self._paused = False
        return replies

    def _remove(self, stream: str) -> None:
        self._batcher.remove(stream)
        self._forecast.forget(stream)

    def _expire(self, version: int) -> None:
        self._cache.expire(oldest_version=version - self._kv_lifetime + 1)
