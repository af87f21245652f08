"""A run's settings, one struct for each table of the config file.

They stand here, apart from the components that they configure, so that reading a config or a
stored run imports neither torch nor Ray. docs/config.md describes each key.
"""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct

from rollouts.scheduler.config import (
    Count,
    CurriculumConfig,
    EvalConfig,
    Positive,
    ScheduleConfig,
    SchedulerSpec,
    SourceSpec,
)

# The upper bound is there to refuse `inf`, which TOML can spell.
PositiveFloat = Annotated[float, Meta(gt=0, le=1e18)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e18)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Text = Annotated[str, Meta(min_length=1)]


class ModelConfig(Struct, frozen=True, kw_only=True):
    name: Text = "HuggingFaceTB/SmolLM2-135M-Instruct"


class SamplingConfig(Struct, frozen=True, kw_only=True):
    temperature: PositiveFloat = 1.0
    max_turn_tokens: Positive = 512
    max_tokens: Positive = 4096
    max_turns: Positive = 32
    max_context: Positive | None = None


class KvConfig(Struct, frozen=True, kw_only=True):
    across_updates: Literal["keep", "recompute"] = "keep"
    max_age: Count | None = None
    device_bytes: Positive = 1_000_000_000
    host_bytes: Count = 2_000_000_000
    disk_bytes: Count = 10_000_000_000


class EnvConfig(Struct, frozen=True, kw_only=True):
    timeout_s: PositiveFloat = 600.0
    retries: Count = 2


class EngineConfig(Struct, frozen=True, kw_only=True):
    kind: Literal["embedded", "vllm", "sglang"] = "embedded"
    count: Positive | None = None
    max_batch: Positive | None = None
    threads: Positive | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    urls: tuple[Text, ...] = ()
    python: Text | None = None
    options: tuple[str, ...] = ()
    gpus: Positive = 1

    @property
    def embedded_batch(self) -> int:
        return self.max_batch or 64


class TrainConfig(Struct, frozen=True, kw_only=True):
    learning_rate: NonNegativeFloat = 1e-5
    keep_checkpoints: Positive | Literal["all"] = 2
    ratio_min: Annotated[float, Meta(ge=0, lt=1)] = 0.5
    ratio_max: Annotated[float, Meta(gt=1, le=1e18)] = 2.0
    beta: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    micro_batch_tokens: Positive = 512
    threads: Positive | None = None


class ColdStartConfig(Struct, frozen=True, kw_only=True):
    steps: Count = 0
    batch_size: Positive = 8
    learning_rate: PositiveFloat = 1e-4


class ClusterConfig(Struct, frozen=True, kw_only=True):
    wait_s: PositiveFloat = 600.0


class StoreConfig(Struct, frozen=True, kw_only=True):
    journal_dir: Text | None = None


class SourceConfig(Struct, frozen=True, kw_only=True):
    file: Text | None = None
    graph: Text | None = None
    env: Text | None = None
    isolate: bool = False
    name: str = ""
    weight: PositiveFloat = 1.0
    eval: bool = False


class Config(Struct, frozen=True, kw_only=True):
    seed: Seed = 0
    updates: Positive = 8
    model: ModelConfig = ModelConfig()
    sampling: SamplingConfig = SamplingConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    curriculum: CurriculumConfig = CurriculumConfig()
    eval: EvalConfig = EvalConfig()
    kv: KvConfig = KvConfig()
    env: EnvConfig = EnvConfig()
    engine: EngineConfig = EngineConfig()
    train: TrainConfig = TrainConfig()
    cold_start: ColdStartConfig = ColdStartConfig()
    cluster: ClusterConfig = ClusterConfig()
    store: StoreConfig = StoreConfig()
    tasks: tuple[SourceConfig, ...] = ()

    @property
    def kv_lifetime(self) -> int:
        return self.schedule.kv_lifetime(self.kv.across_updates, self.kv.max_age)

    def scheduler_spec(self, task_counts: Mapping[int, int]) -> SchedulerSpec:
        """`task_counts` has the length of each source that is a file."""
        return SchedulerSpec(
            schedule=self.schedule,
            updates=self.updates,
            retries=self.env.retries,
            sources=tuple(
                SourceSpec(weight=source.weight, tasks=task_counts.get(number), eval=source.eval)
                for number, source in enumerate(self.tasks)
            ),
            curriculum=self.curriculum,
            eval=self.eval,
            train_zero_advantage=self.train.beta > 0,
        )
