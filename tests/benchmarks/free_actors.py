"""Stand-ins that cost nothing, for measuring everything else: an engine, a trainer, a tokenizer."""

import asyncio
import random
import time
from collections import defaultdict

from cluster.actors.episodes import EpisodeActor
from cluster.context import ActorClasses
from rollouts.base.mailbox import Mailbox
from rollouts.inference.protocol import EngineFacts, Measurement, Reply, Request
from rollouts.scheduler.events import EngineReported
from rollouts.types.examples import StepMetrics
from rollouts.types.kv_counters import KvCounters
from rollouts.types.memory_plan import MemoryPlan
from rollouts.types.step_times import StepTimes

TURN_TOKENS, OBSERVATION_TOKENS, END = 32, 96, 1
LINKS = "abcd"
_CHANCE = random.Random(0)
TOKENS = [_CHANCE.randrange(10, 50_000) for _ in range(2**16)]
LOGPROBS = [-_CHANCE.expovariate(1) for _ in range(2**16)]


def some(values, count):
    start = _CHANCE.randrange(len(values) - count)
    return values[start : start + count]


class FreeEngine:
    """It answers each turn at once, with random tokens."""

    async def start(self, model, terms, share, url):
        self.replies, self.version, self.began = defaultdict(Mailbox), 0, time.monotonic()
        self.tokens = 0
        return EngineFacts("nowhere", 10**7, "nothing")

    async def serve(self):
        await Mailbox().take()

    async def send(self, client, messages):
        for message in messages:
            if isinstance(message, Request):
                self.tokens += TURN_TOKENS
                reply = Reply(
                    stream=message.stream,
                    token_ids=(*some(TOKENS, TURN_TOKENS - 1), END),
                    logprobs=tuple(some(LOGPROBS, TURN_TOKENS)),
                    version=self.version,
                    kv_version=self.version,
                    finished=True,
                )
                self.replies[client].put(reply)

    async def receive(self, client):
        return await self.replies[client].take()

    async def load(self, weights, version):
        self.version = version

    async def measure(self, number):
        uptime_s = time.monotonic() - self.began
        report = EngineReported(engine=number, uptime_s=uptime_s, sampled_tokens=self.tokens)
        return Measurement(report, KvCounters(), StepTimes())

    async def ignore(self, *_):
        pass

    use_pool = drop_client = pause = leave = ignore


class FreeTrainer:
    """It is sent every batch, and writes a checkpoint of one byte."""

    async def start(self, *_):
        pass

    load = reload_to_device = snapshot = start

    async def publish(self, *_):
        return {}

    async def plan(self, _):
        sizes = {"kv_bytes": 0, "max_batch": 1, "micro_batch_tokens": 1, "activation_tokens": 1}
        return MemoryPlan(**sizes, trainable_tokens=10**7, engine_leaves=True, trainer_leaves=False)

    async def offload(self):
        return []

    async def update(self, share, *_):
        tokens = sum(len(e.targets) for parcel in await asyncio.gather(*share) for e in parcel)
        return StepMetrics(loss=0, grad_norm=0, loss_tokens=tokens), 1

    async def write(self, *parcels):
        for remote_dir in parcels:
            (remote_dir.folder / "nothing").write_text("0")
        return 0.0


class Tokenized:
    stop_ids = frozenset({END})

    def with_options(self, options):
        return self

    def prompt(self, messages, *_):
        return some(TOKENS, OBSERVATION_TOKENS)

    follow_up = prompt

    def is_thinking(self, *_):
        return False

    overflows = is_thinking

    def action(self, sampled):
        return f"open {LINKS[sampled[0] % len(LINKS)]}"


class TokenizedEpisodes(EpisodeActor):
    def chat_format(self, model):
        return Tokenized()


FREE = ActorClasses(FreeEngine, FreeTrainer, TokenizedEpisodes)
