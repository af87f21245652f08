"""A run's settings, one struct for each table of the config file.

They stand here, apart from the components that they configure, so that reading a config or a
stored run imports neither torch nor Ray. docs/config.md describes each key.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct

from rollouts.envs.rows import TaskType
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
Share = Annotated[float, Meta(gt=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Text = Annotated[str, Meta(min_length=1)]


class ModelConfig(Struct, frozen=True, kw_only=True):
    name: Text = "HuggingFaceTB/SmolLM2-135M-Instruct"


class SamplingConfig(Struct, frozen=True, kw_only=True):
    temperature: NonNegativeFloat = 1.0
    top_p: Share = 1.0
    top_k: Count = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: PositiveFloat = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    max_turn_tokens: Positive = 512
    max_tokens: Positive = 4096
    max_turns: Positive = 32
    max_context: Positive | None = None

    @property
    def distortions(self) -> dict[str, float]:
        """The settings that take it away from the model's whole distribution."""
        plain = SamplingConfig()
        names = [e for e in self.__struct_fields__ if e.endswith(("_p", "_k", "_penalty"))]
        return {e: getattr(self, e) for e in names if getattr(self, e) != getattr(plain, e)}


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
    kind: Literal["embedded", "own", "none"] = "embedded"
    ranks: Positive = 1
    learning_rate: NonNegativeFloat = 1e-5
    keep_checkpoints: Positive | Literal["all"] = 2
    loss: Literal["masked", "clip"] = "masked"
    ratio_min: Annotated[float, Meta(ge=0, lt=1)] | None = None
    ratio_max: Annotated[float, Meta(gt=1, le=1e18)] | None = None
    beta: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    distill_clip: PositiveFloat = 5.0
    micro_batch_tokens: Positive = 2048
    activation_checkpointing: bool = False
    free_memory: bool | None = None
    threads: Positive | None = None

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        low, high = (0.5, 2.0) if self.loss == "masked" else (0.8, 1.2)
        return low if self.ratio_min is None else self.ratio_min, self.ratio_max or high


class ColdStartConfig(Struct, frozen=True, kw_only=True):
    steps: Count = 0
    batch_size: Positive = 8
    learning_rate: PositiveFloat = 1e-4
    chats: tuple[Text, ...] = ()
    runs: tuple[Text, ...] = ()
    best_share: Share = 0.25


class EffortConfig(Struct, frozen=True, kw_only=True):
    budgets: Text | None = None
    stage_updates: Positive | None = None
    prompt: str = "Effort: {effort}\n\n"


class TeacherConfig(Struct, frozen=True, kw_only=True):
    domain: Text
    effort: Text | None = None
    model: Text | None = None
    url: Text | None = None


class DistillConfig(Struct, frozen=True, kw_only=True):
    memory_bytes: Positive = 8_000_000_000


class ClusterConfig(Struct, frozen=True, kw_only=True):
    wait_s: PositiveFloat = 600.0


class StoreConfig(Struct, frozen=True, kw_only=True):
    journal_dir: Text | None = None


class MixConfig(Struct, frozen=True):
    """Weights, by name or by a span such as "4-8". An empty table leaves the default."""

    types: dict[TaskType, PositiveFloat] = {}
    domains: dict[str, PositiveFloat] = {}
    depths: dict[str, PositiveFloat] = {}
    hops: dict[str, PositiveFloat] = {}


def span_of(key: str) -> range:
    """Empty unless it is a number, or two in order."""
    ends = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", key)
    return range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)


class SourceConfig(Struct, frozen=True, kw_only=True):
    file: Text | None = None
    graph: Text | None = None
    env: Text | None = None
    isolate: bool = False
    name: str = ""
    weight: PositiveFloat = 1.0
    eval: bool = False
    count: Positive | None = None
    held_out: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    mix: MixConfig = MixConfig()
    solver: Text | None = None
    domain: str = ""
    effort: Text | None = None
    tau: PositiveFloat | tuple[PositiveFloat, ...] = ()

    @property
    def taus(self) -> tuple[float, ...]:
        """One for each stage."""
        return self.tau if isinstance(self.tau, tuple) else (self.tau,)


class Config(Struct, frozen=True, kw_only=True):
    seed: Seed = 0
    updates: Count = 8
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
    effort: EffortConfig = EffortConfig()
    distill: DistillConfig = DistillConfig()
    cluster: ClusterConfig = ClusterConfig()
    store: StoreConfig = StoreConfig()
    tasks: tuple[SourceConfig, ...] = ()
    teachers: tuple[TeacherConfig, ...] = ()

    @property
    def is_collecting(self) -> bool:
        """Rollouts only: every task is played on version 0, as in an evaluation."""
        return self.train.kind == "none"

    @property
    def trainer_ranks(self) -> int:
        """The embedded trainer also makes a cold start, and scores with teachers."""
        is_needed = self.train.kind == "embedded" or self.cold_start.steps or self.teachers
        return self.train.ranks if is_needed else 0

    def teacher_of(self, source: SourceConfig) -> int | None:
        keys = [(each.domain, each.effort) for each in self.teachers]
        key = (source.domain, source.effort)
        return keys.index(key) if key in keys and not source.eval else None

    def preface(self, source: SourceConfig) -> str:
        """What stands before the first observation, to tell the model its effort."""
        return self.effort.prompt.replace("{effort}", source.effort) if source.effort else ""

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
                SourceSpec(
                    weight=source.weight,
                    tasks=min(filter(None, (source.count, task_counts.get(number))), default=None),
                    eval=source.eval or self.is_collecting,
                    distilled=self.teacher_of(source) is not None,
                )
                for number, source in enumerate(self.tasks)
            ),
            curriculum=self.curriculum,
            eval=self.eval,
            train_zero_advantage=self.train.beta > 0,
            evaluating_per_engine=2 * self.engine.embedded_batch * self.is_collecting,
        )
