"""An embedded engine that is stepped by hand."""

import pytest

from rollouts.config.schema import Config, EngineConfig, KvConfig, TrainConfig
from rollouts.inference.embedded.engine import EmbeddedEngine
from rollouts.inference.kv.external import TieredPool
from rollouts.models.loading import best_device
from rollouts.models.memory_plan import DeviceUsers
from tests import tiny
from tests.inference.streams import Streams


class Bench(Streams):
    def __init__(
        self, model, tokens=4096, max_batch=64, pool=None, dtype="float32", train=(), **kv
    ):
        super().__init__()
        config = Config(
            kv=KvConfig(device_bytes=tokens * tiny.TOKEN_BYTES, **{"restore": "always"} | kv),
            engine=EngineConfig(max_batch=max_batch, dtype=dtype),
            train=TrainConfig(free_memory=True, **dict(train)),
        )
        self.pool = pool or TieredPool(kv.get("host_bytes", 2**28), 0, model / "unused")
        takes_turns = DeviceUsers(engines=1, ranks=1)
        self.engine = EmbeddedEngine(model, config, best_device(), takes_turns)
        self.engine.use_pool(self.pool)
        self.kv = self.engine.counters

    def run_ahead(self):
        """Overlap steps as a GPU does, without waiting for Triton's interpreter."""
        engine, logits = self.engine, self.engine._runner.logits

        def with_unread_tokens(pool, spans):
            def token(given):
                return given if given >= 0 else int(engine._launched.samples[~given, 0])

            return logits(pool, [e._replace(tokens=[*map(token, e.tokens)]) for e in spans])

        engine._runs_ahead, engine._runner.logits = True, with_unread_tokens
        return self

    def ask(self, *request, **changes):
        self.engine.accept(self.request(*request, **changes))

    def run(self):
        for _ in range(5000):
            if not self.engine.busy:
                return
            self.take(self.engine.step())
        pytest.fail("the engine makes no progress")

    def update(self, folder, version, free_memory=True):
        self.take(self.engine.pause(free_memory))
        self.take(self.engine.load(folder, version))
