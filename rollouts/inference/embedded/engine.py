"""The embedded engine, as synchronous steps. It can stop between any two tokens.

A reply's log-probabilities are those of the distribution that its tokens were drawn from, and its
version is that of the weights which drew them.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from rollouts.base.errors import InputError, RunError, first_line
from rollouts.config.schema import Config
from rollouts.inference.embedded.batcher import Batcher, Chunk, DeviceTurn
from rollouts.inference.embedded.distortions import distorted, has_penalties
from rollouts.inference.embedded.meter import EmbeddedMeter
from rollouts.inference.embedded.probe import probed
from rollouts.inference.embedded.sampler import sample
from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.embedded.speedups import Speedups, speed_up
from rollouts.inference.embedded.steps import LaunchedStep
from rollouts.inference.kv.device import DevicePool
from rollouts.inference.kv.external import ExternalKv
from rollouts.inference.kv.forecast import Forecast
from rollouts.inference.kv.keys import BLOCK_TOKENS
from rollouts.inference.kv.prefixes import PrefixCache
from rollouts.inference.protocol import (
    EngineFacts,
    Forget,
    HandOver,
    Measurement,
    Message,
    Reply,
    Request,
    Rerank,
)
from rollouts.models.experts import ChosenExperts
from rollouts.models.files import ADAPTER_FILE, PUBLISHED_FILE
from rollouts.models.fusion import FUSED_DEVICES
from rollouts.models.loading import HOST, chosen_dtype, empty_caches, load_model
from rollouts.models.lora import MergedWeights
from rollouts.models.memory_plan import PREFILL_TOKENS, DeviceUsers
from rollouts.models.published import WeightFiles, named_weights
from rollouts.models.routing import shape_to_replay
from rollouts.models.sizes import plan_for

PREFETCHED_CALLS = 16
WRITTEN_AHEAD_TOKENS = {"cpu": 0, "cuda": 4 * PREFILL_TOKENS["cuda"]}
"""KV to write back ahead of eviction. On a CPU, copying early only takes the model's cores."""
HOST_POOL_RATIO = 16
"""By default the host KV pool (pinned, on a GPU) is at most this many times a device pool."""
_ALONE = DeviceUsers(engines=1, ranks=0)


class EmbeddedEngine:
    def __init__(
        self, folder: Path, config: Config, device: torch.device, users: DeviceUsers = _ALONE
    ) -> None:
        self._device, self._dtype = device, chosen_dtype(config.engine.dtype, device)
        self._plan = plan = plan_for(folder, config, device, users)
        with _explaining_lack_of_memory():
            model = load_model(folder, device, self._dtype)
            context = getattr(model.config, "max_position_embeddings", None)
            self._runner, probe = probed(model)
            self._routing = shape_to_replay(folder) if config.train.replay_routing else None
            chosen = ChosenExperts(model, self._routing) if self._routing else None
            fast = Speedups(probe.shape())
            if config.engine.fused and device.type in FUSED_DEVICES:
                fast = speed_up(self._runner, probe, plan.max_batch, context or 2**20)
        empty_caches()
        self._runner.chosen_experts = chosen  # only now, since the fast paths' tests compare logits
        self._fused, self._notices, shape = fast.runner, fast.notices, fast.shape
        # A CPU repacks float32 weights, and beside that their page faults cost little.
        self._files = WeightFiles(device, stays_mapped=self._dtype != torch.float32)
        self._base = self._weights_in(folder) if config.train.lora_rank else {}
        self._sampling, self._kv = config.sampling, config.kv
        self._pool = DevicePool(shape, plan.kv_bytes, device)
        self._cache = PrefixCache(self._pool, config.kv.restore == "always")
        if not self._cache.capacity_tokens:
            raise InputError(
                f"kv.device_bytes: {BLOCK_TOKENS} tokens of this model's KV take "
                f"{(1 + shape.state_pages) * shape.block_bytes} bytes. "
                "Raise it to hold at least one whole context."
            )
        self.facts = EngineFacts(
            f"on {device.type} in {str(self._dtype).removeprefix('torch.')}, "
            f"with {', '.join([f'{torch.get_num_threads()} threads', *fast.features])}",
            self._cache.capacity_tokens,
            "kv.device_bytes",
            context,
            shape.block_bytes // BLOCK_TOKENS,
            plan,
        )
        self._batcher = Batcher(self._cache, plan.max_batch, PREFILL_TOKENS[device.type])
        self._meter = EmbeddedMeter(self._batcher, self._cache, self.facts.token_bytes)
        self._forecast = Forecast()
        self._kv_lifetime = config.kv_lifetime
        # Penalties need the last token on the host, and a recurrent state cannot take a step back.
        self._runs_ahead = bool(self._fused) and not (shape.states or has_penalties(self._sampling))
        self._launched: LaunchedStep | None = None
        self._version = 0
        self._paused = False
        self.counters = self._cache.counters
        if self._fused and device.type == "cuda" and not plan.engine_leaves:
            with _explaining_lack_of_memory():
                self._fused.capture_all(self._pool)

    def use_pool(self, external: ExternalKv) -> None:
        """Offload KV to `external`, which replaces any earlier pool."""
        if self._kv.host_bytes != 0 or self._kv.disk_bytes:
            most = self._kv.host_bytes or HOST_POOL_RATIO * max(self._plan.kv_bytes, 2**28)
            self._cache.use_pool(external, most)

    @property
    def busy(self) -> bool:
        return bool(self._batcher.turns or self._launched) and not self._paused

    def accept(self, message: Message) -> list[Reply]:
        self._meter.advance(self._paused)
        replies = self._read_step() if isinstance(message, HandOver) else []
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
                replies += [turn.reply(self._version, handed_over=True)] if turn else []
        return replies

    def measure(self, number: int) -> Measurement:
        report = self._meter.report(number, self._paused)
        warnings, self._notices = tuple(f"the engine {each}" for each in self._notices), []
        return Measurement(report, copy(self.counters), copy(self._meter.step_times), warnings)

    def step(self) -> list[Reply]:
        """Launch one forward pass and read one. Returns the last replies of finished turns."""
        with _explaining_lack_of_memory():
            chunks = self._batcher.plan() if self.busy else []
        self.prefetch()
        if not chunks:
            if self._launched:
                return self._read_step()
            for awaited in self._batcher.copying[:1]:
                awaited.wait()
            return []
        with _explaining_lack_of_memory():
            step = LaunchedStep(chunks, partial(self._sample, chunks), self._device, self._launched)
        self._cache.write_ahead(WRITTEN_AHEAD_TOKENS[self._device.type])  # while a GPU computes
        for turn, prefix, end in chunks:
            start, prefix.length = prefix.length, end
            if start < turn.shared_tokens <= end:
                self._cache.publish(prefix, turn.tokens, turn.shared_tokens)
        replies, self._launched = self._read_step(), step
        for row, turn in enumerate(step.turns):
            turn.unread_row = row
        return replies if self._runs_ahead else self._read_step()

    def prefetch(self) -> None:
        """Start fetching KV for the next queued turns, and for tool calls about to return."""
        if not self._paused:
            due = self._forecast.due(time.monotonic())[:PREFETCHED_CALLS]
            self._cache.prefetch([*self._batcher.next_streams(), *due])

    def flush(self) -> list[Reply]:
        """Return the tokens that unfinished turns have sampled since their last reply."""
        turns = self._batcher.turns.values()
        return [turn.reply(self._version) for turn in turns if turn.unsent_logprobs]

    def pause(self, free_memory: bool) -> list[Reply]:
        """Stop until the next version is loaded. Returns what was sampled up to here."""
        replies = self._read_step()
        self._meter.advance(self._paused)
        self._paused = True
        for turn in self._batcher.turns.values():
            self._batcher.suspend(turn)
        if free_memory and self._plan.engine_leaves:
            self._expire(self._version + 1)
            if self._fused:
                self._fused.drop_graphs()
            self._runner.release()  # `load` brings the next weights
            self._cache.offload_all()
            empty_caches()
        return replies + self.flush()

    def load(self, folder: Path, version: int) -> list[Reply]:
        """Load new weights and resume. Returns the unsent tokens sampled with the old ones."""
        replies = self.pause(free_memory=False)
        self._version = version
        self._expire(version)
        self._cache.prefetch(self._batcher.next_streams())
        with _explaining_lack_of_memory():
            self._runner.load(self._weights_in(folder))
        for turn in self._batcher.turns.values():
            turn.choose_kv(version, self._kv_lifetime)
        self._meter.advance(paused=True)
        self._paused = False
        return replies

    def _weights_in(self, folder: Path) -> Mapping[str, Tensor]:
        if (folder / ADAPTER_FILE).exists():
            return MergedWeights(self._base, folder, self._device)
        if (folder / PUBLISHED_FILE).exists():
            return self._files.read(folder / PUBLISHED_FILE)
        return named_weights(load_model(folder, HOST, self._dtype))

    def _sample(self, chunks: list[Chunk], turns: list[DeviceTurn]) -> Tensor:
        spans = [
            TokenSpan(
                turn.tokens[own.length : end] if turn.unread_row is None else [~turn.unread_row],
                *(own.length, own.blocks, own.state, end == turn.length),
            )
            for turn, own, end in chunks
        ]
        if self._fused:
            unread = self._launched.samples if self._launched else None
            logits = self._fused.logits(self._pool, spans, unread)
        else:
            logits = self._runner.logits(self._pool, spans)
        width = self._routing.layers * self._routing.top_k if self._routing else 0
        logits, routing = logits.tensor_split([logits.shape[1] - width], dim=1)
        samples = sample(distorted(logits, turns, self._sampling), turns)
        return torch.cat([samples, routing], dim=1) if width else samples

    def _read_step(self) -> list[Reply]:
        """Wait for the launched step, if any. Returns the last replies of the turns that it ends.

        A turn that has since met a stop token, or been forgotten, is not given its sample.
        """
        step, self._launched, replies = self._launched, None, list[Reply]()
        if step is None:
            return replies
        samples, seconds = step.read(self._routing)
        self._meter.count_step(step, seconds)
        for turn, sampled in zip(step.turns, samples, strict=True):
            stream, turn.unread_row = turn.request.stream, None
            if self._batcher.turns.get(stream) is turn:
                turn.add(*sampled)
                if turn.is_finished:
                    self._batcher.remove(stream)
                    self._forecast.wait_began(stream, time.monotonic())
                    replies.append(turn.reply(self._version))
        return replies

    def _remove(self, stream: str) -> None:
        self._batcher.remove(stream)
        self._forecast.forget(stream)

    def _expire(self, version: int) -> None:
        self._cache.expire(oldest_version=version - self._kv_lifetime + 1)


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"the engine ran out of GPU memory ({first_line(error).partition('. Of ')[0]}). If "
            "another program uses that GPU, end it, or lower kv.device_bytes or engine.max_batch."
        ) from error
