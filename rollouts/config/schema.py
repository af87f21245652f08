"""A run's settings, one struct for each table of the config file.

They stand here, apart from the components that they configure, so that reading a config or a
stored run imports neither torch nor Ray. docs/config.md describes each key.
"""

import random
from collections.abc import Collection, Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct

from rollouts.base.seeds import derive_seed
from rollouts.config.built_in import BUILT_IN_TOOLS, LOSSES, SANDBOX_TOOLS
from rollouts.config.mcp import McpEntry, McpServer, server_of
from rollouts.config.sources.common import SourceConfig
from rollouts.config.sources.files import AgentSource, FileSource, HarborSource
from rollouts.config.sources.kinds import Source
from rollouts.config.values import (
    NonNegativeFloat,
    Penalty,
    PositiveFloat,
    Seed,
    Share,
    Text,
    is_code,
)
from rollouts.scheduler.config import (
    Count,
    CurriculumConfig,
    EvalConfig,
    Positive,
    ScheduleConfig,
    SchedulerSpec,
    SourceSpec,
)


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
    stop: Text | tuple[Text, ...] = ()
    max_turn_tokens: Positive | None = None
    max_tokens: Positive | None = None
    max_turns: Positive | None = None
    max_context: Positive | None = None

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop

    @property
    def distortions(self) -> dict[str, float]:
        """The settings in use that truncate or distort the model's sampling distribution."""
        plain = SamplingConfig()
        names = [e for e in self.__struct_fields__ if e.endswith(("_p", "_k", "_penalty"))]
        return {e: getattr(self, e) for e in names if getattr(self, e) != getattr(plain, e)}


class KvConfig(Struct, frozen=True, kw_only=True):
    across_updates: Literal["keep", "recompute"] = "keep"
    max_age: Count | None = None
    restore: Literal["cheaper", "always"] = "cheaper"
    device_bytes: Positive | None = None
    host_bytes: Count | None = None
    disk_bytes: Count = 10_000_000_000


class EnvConfig(Struct, frozen=True, kw_only=True):
    timeout_s: PositiveFloat = 600.0
    retries: Count = 2
    processes: Positive = 4


class HarnessConfig(Struct, frozen=True, kw_only=True):
    name: str = ""
    weight: PositiveFloat = 1.0
    system: str = ""
    tools: tuple[Text, ...] = ()
    mcp: tuple[McpEntry, ...] = ()
    schema_style: Literal["model", "json", "python", "markdown"] = "model"
    call_format: Literal["model", "json", "xml"] = "model"
    template_options: dict[str, bool | int | float | str] = {}
    max_result_chars: Positive = 4000
    context: Literal["keep", "truncate", "compact"] = "keep"
    max_context: Positive | None = None
    summary_tokens: Positive = 256

    @property
    def has_workspace(self) -> bool:
        return any(each in SANDBOX_TOOLS for each in self.tools)

    @property
    def own_tools(self) -> list[str]:
        return [each for each in self.tools if each not in BUILT_IN_TOOLS]

    @property
    def servers(self) -> list[McpServer]:
        return [*map(server_of, self.mcp)]


HOST_IMAGE = "host"
"""In `sandbox.images`, it stands for the sandbox's usual system."""


class SandboxConfig(Struct, frozen=True, kw_only=True):
    kind: Literal["embedded", "e2b"] = "embedded"
    timeout_s: Annotated[float, Meta(gt=0, le=1e6)] = 60.0
    output_bytes: Positive = 1_000_000
    processes: Annotated[int, Meta(ge=4, le=10**6)] = 128
    memory_bytes: Annotated[int, Meta(ge=2**24, le=2**50)] = 2_000_000_000
    disk_bytes: Annotated[int, Meta(ge=2**12, le=2**31)] = 250_000_000
    mounts: tuple[Text, ...] = ()
    template: Text | None = None
    images: dict[str, Text] = {}
    network: bool = False
    chromium: Text = "chromium"


class JudgeConfig(Struct, frozen=True, kw_only=True):
    url: Text | None = None
    model: Text | None = None
    max_tokens: Positive = 2048
    max_result_chars: Positive = 20_000
    connections: Positive = 16


class GatewayConfig(Struct, frozen=True, kw_only=True):
    host: Text = "127.0.0.1"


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
    fused: bool = True


CHECKPOINT_SHARE = 1 / 20
"""Without `checkpoint_every`, writing checkpoints may take this share of a run's time."""


class TrainConfig(Struct, frozen=True, kw_only=True):
    kind: Literal["embedded", "own", "none"] = "embedded"
    ranks: Positive = 1
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    learning_rate: NonNegativeFloat = 1e-5
    warmup_updates: Count = 0
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    weight_decay: NonNegativeFloat = 0.0
    minibatches: Positive = 1
    lora_rank: Annotated[int, Meta(ge=1, le=512)] | None = None
    lora_alpha: Positive | None = None
    keep_checkpoints: Positive | Literal["all"] = 2
    keep_every: Positive | None = None
    keep_best: bool = False
    checkpoint_every: Positive | None = None
    advantage: Text = "rloo"
    loss: Text = "masked"
    loss_mean: Literal["token", "sequence"] | None = None
    kl_weight: NonNegativeFloat = 0.0
    entropy_weight: NonNegativeFloat = 0.0
    ratio_min: Annotated[float, Meta(ge=0, lt=1)] | None = None
    ratio_max: Annotated[float, Meta(gt=1, le=1e18)] | None = None
    beta: NonNegativeFloat = 0.0
    replay_routing: bool = False
    max_grad_norm: PositiveFloat = 1.0
    distill_clip: PositiveFloat = 5.0
    micro_batch_tokens: Positive | None = None
    activation_checkpointing: bool | None = None
    fused: bool = True
    free_memory: bool | None = None
    threads: Positive | None = None

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        low, high = LOSSES[self.loss].ratio_bounds
        return low if self.ratio_min is None else self.ratio_min, self.ratio_max or high

    @property
    def means_sequences(self) -> bool:
        """Whether each trajectory has the same weight in the loss, however long it is."""
        return (self.loss_mean or ("sequence" if self.loss == "gspo" else "token")) == "sequence"

    @property
    def trains_zero_advantage(self) -> bool:
        """Whether the loss may have a term that remains when the advantage is zero."""
        return bool(self.beta or self.kl_weight or self.entropy_weight or is_code(self.loss))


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
    overlong_tokens: Positive | None = None
    overlong_penalty: PositiveFloat = 1.0


class TeacherConfig(Struct, frozen=True, kw_only=True):
    domain: Text
    effort: Text | None = None
    model: Text | None = None
    url: Text | None = None


class DistillConfig(Struct, frozen=True, kw_only=True):
    memory_bytes: Positive = 8_000_000_000


class ClusterConfig(Struct, frozen=True, kw_only=True):
    wait_s: PositiveFloat = 600.0
    silence_s: Annotated[float, Meta(ge=1, le=1e18)] = 300.0


class StoreConfig(Struct, frozen=True, kw_only=True):
    journal_dir: Text | None = None


class MetricsConfig(Struct, frozen=True, kw_only=True):
    tensorboard: bool = True
    wandb_project: Text | None = None
    prometheus_port: Annotated[int, Meta(ge=1, le=65535)] | None = None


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
    metrics: MetricsConfig = MetricsConfig()
    sandbox: SandboxConfig = SandboxConfig()
    gateway: GatewayConfig = GatewayConfig()
    judge: JudgeConfig = JudgeConfig()
    tasks: tuple[Source, ...] = ()
    harnesses: tuple[HarnessConfig, ...] = ()
    teachers: tuple[TeacherConfig, ...] = ()

    @property
    def is_collecting(self) -> bool:
        """Rollouts only: every task is played on version 0, as in an evaluation."""
        return self.train.kind == "none"

    @property
    def task_files(self) -> dict[int, str]:
        """Where the tasks of each source with a fixed list of them are, by the source's number."""
        return {n: each.origin for n, each in enumerate(self.tasks) if isinstance(each, FileSource)}

    @property
    def trainer_ranks(self) -> int:
        """How many embedded trainer ranks to start. SFT and teachers need them too."""
        is_needed = self.train.kind == "embedded" or self.cold_start.steps or self.teachers
        return self.train.ranks if is_needed else 0

    def harnesses_of(self, source: SourceConfig) -> list[HarnessConfig]:
        """A source gets every harness by default. An outside agent gets only those it names."""
        is_free = source.harnesses is None and not isinstance(source, AgentSource)
        named = [e for e in self.harnesses if is_free or e.name in (source.harnesses or ())]
        return named or [HarnessConfig()]

    def has_workspace(self, source: SourceConfig) -> bool:
        return isinstance(source, AgentSource | HarborSource) or all(
            each.has_workspace for each in self.harnesses_of(source)
        )

    def plays(self, source: int) -> int:
        """How many times each task is drawn: once per harness if not trained on, else once."""
        entry = self.tasks[source]
        return len(self.harnesses_of(entry)) if entry.eval or self.is_collecting else 1

    def harness_for(self, source: int, index: int) -> HarnessConfig:
        """Returns the harness of the group that is drawn from `source` with this index."""
        choices = self.harnesses_of(self.tasks[source])
        if self.plays(source) == len(choices):
            return choices[index % len(choices)]
        chooser = random.Random(derive_seed(self.seed, "harness", source, index))
        return chooser.choices(choices, [each.weight for each in choices])[0]

    def teacher_of(self, source: SourceConfig) -> int | None:
        keys = [(each.domain, each.effort) for each in self.teachers]
        key = (source.domain, source.effort)
        return keys.index(key) if key in keys and not source.eval else None

    def preface(self, source: SourceConfig) -> str:
        """Returns the text before the first observation that tells the model its effort."""
        return self.effort.prompt.replace("{effort}", source.effort) if source.effort else ""

    @property
    def kv_lifetime(self) -> int:
        return self.schedule.kv_lifetime(self.kv.across_updates, self.kv.max_age)

    def scheduler_spec(
        self, task_counts: Mapping[int, int], group_rewards: Collection[int] = ()
    ) -> SchedulerSpec:
        """`task_counts` has the length of each source that is a file.

        `group_rewards` are the sources whose reward functions need a whole group.
        """

        def draws(number: int) -> int | None:
            counts = filter(None, (self.tasks[number].count, task_counts.get(number)))
            return min((count * self.plays(number) for count in counts), default=None)

        return SchedulerSpec(
            schedule=self.schedule,
            updates=self.updates,
            retries=self.env.retries,
            sources=tuple(
                SourceSpec(
                    weight=source.weight,
                    tasks=draws(number),
                    eval=source.eval or self.is_collecting,
                    distilled=self.teacher_of(source) is not None,
                    judged=source.is_judged or number in group_rewards,
                )
                for number, source in enumerate(self.tasks)
            ),
            curriculum=self.curriculum,
            eval=self.eval,
            advantage=self.train.advantage,
            train_zero_advantage=self.train.trains_zero_advantage,
            evaluating_per_engine=2 * (self.engine.max_batch or 64) * self.is_collecting,
        )
