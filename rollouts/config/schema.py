"""A run's settings, one struct for each table of the config file.

They stand here, apart from the components that they configure, so that reading a config or a
stored run imports neither torch nor Ray. docs/config.md describes each key.
"""

import random
import re
from collections.abc import Collection, Mapping
from itertools import repeat
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rollouts.base.seeds import derive_seed
from rollouts.scheduler.config import (
    Count,
    CurriculumConfig,
    EvalConfig,
    Positive,
    ScheduleConfig,
    SchedulerSpec,
    SourceSpec,
)
from rollouts.types.synthesized import MAX_DIFFICULTY, AssignmentType, TaskType

# The upper bound is there to refuse `inf`, which TOML can spell.
PositiveFloat = Annotated[float, Meta(gt=0, le=1e18)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e18)]
Share = Annotated[float, Meta(gt=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Text = Annotated[str, Meta(min_length=1)]


BUILT_IN_TOOLS = ("bash", "python", "read_file", "write_file", "edit_file")
BUILT_IN_REWARDS = ("exact", "number", "math", "tests", "agent", "judge")


def is_code(name: str) -> bool:
    """It names a file of the user's and something in it, and nothing built in."""
    return ":" in name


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
    max_turn_tokens: Positive | None = None
    max_tokens: Positive | None = None
    max_turns: Positive | None = None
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
    schema_style: Literal["model", "json", "python", "markdown"] = "model"
    call_format: Literal["model", "json", "xml"] = "model"
    template_options: dict[str, bool | int | float | str] = {}
    max_result_chars: Positive = 4000
    context: Literal["keep", "truncate", "compact"] = "keep"
    max_context: Positive | None = None
    summary_tokens: Positive = 256

    @property
    def has_workspace(self) -> bool:
        return not all(map(is_code, self.tools))


class SandboxConfig(Struct, frozen=True, kw_only=True):
    kind: Literal["embedded", "e2b"] = "embedded"
    timeout_s: Annotated[float, Meta(gt=0, le=1e6)] = 60.0
    output_bytes: Positive = 1_000_000
    processes: Annotated[int, Meta(ge=4, le=10**6)] = 128
    memory_bytes: Annotated[int, Meta(ge=2**24, le=2**50)] = 2_000_000_000
    disk_bytes: Annotated[int, Meta(ge=2**12, le=2**31)] = 250_000_000
    mounts: tuple[Text, ...] = ()
    template: Text | None = None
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


class TrainConfig(Struct, frozen=True, kw_only=True):
    kind: Literal["embedded", "own", "none"] = "embedded"
    ranks: Positive = 1
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    learning_rate: NonNegativeFloat = 1e-5
    keep_checkpoints: Positive | Literal["all"] = 2
    checkpoint_every: Positive | None = None
    loss: Literal["masked", "clip"] = "masked"
    ratio_min: Annotated[float, Meta(ge=0, lt=1)] | None = None
    ratio_max: Annotated[float, Meta(gt=1, le=1e18)] | None = None
    beta: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    distill_clip: PositiveFloat = 5.0
    micro_batch_tokens: Positive | None = None
    activation_checkpointing: bool | None = None
    fused: bool = True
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


class MetricsConfig(Struct, frozen=True, kw_only=True):
    tensorboard: bool = True
    wandb_project: Text | None = None
    prometheus_port: Annotated[int, Meta(ge=1, le=65535)] | None = None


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
    type: AssignmentType | None = None
    difficulty: Annotated[int, Meta(ge=1, le=MAX_DIFFICULTY)] | None = None
    forms: tuple[Text, ...] = ()
    reasoning_gym: Text | None = None
    gem: Text | None = None
    options: dict[str, Any] = {}
    env: Text | None = None
    reward: Text | tuple[Text, ...] = ()
    reward_weights: tuple[Annotated[float, Meta(ge=-1e18, le=1e18)], ...] = ()
    prompt_key: Text | None = None
    answer_key: Text | None = None
    agent: tuple[str, ...] = ()
    confined: bool = True
    agent_env: tuple[Text, ...] = ()
    group_reward: bool | None = None
    harnesses: tuple[Text, ...] | None = None
    isolate: bool | None = None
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
    sigma: PositiveFloat | None = None

    @property
    def is_judged(self) -> bool:
        return "judge" in self.rewards

    @property
    def needs_budgets(self) -> bool:
        return bool(self.taus or self.sigma)

    @property
    def gym(self) -> str | None:
        return self.reasoning_gym or self.gem

    @property
    def rewards(self) -> tuple[str, ...]:
        return self.reward if isinstance(self.reward, tuple) else (self.reward,)

    @property
    def weighted_rewards(self) -> list[tuple[str, float]]:
        return list(zip(self.rewards, self.reward_weights or repeat(1.0), strict=False))

    @property
    def functions(self) -> list[str]:
        return list(filter(is_code, self.rewards))

    @property
    def agent_scripts(self) -> list[str]:
        return [each for each in self.agent if re.fullmatch(r"[^-{][^{]*\.py", each)]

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
    metrics: MetricsConfig = MetricsConfig()
    sandbox: SandboxConfig = SandboxConfig()
    gateway: GatewayConfig = GatewayConfig()
    judge: JudgeConfig = JudgeConfig()
    tasks: tuple[SourceConfig, ...] = ()
    harnesses: tuple[HarnessConfig, ...] = ()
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

    def harnesses_of(self, source: SourceConfig) -> list[HarnessConfig]:
        """An outside agent has its own, so it gets none that it does not name."""
        is_free = source.harnesses is None and not source.agent
        named = [e for e in self.harnesses if is_free or e.name in (source.harnesses or ())]
        return named or [HarnessConfig()]

    def has_workspace(self, source: SourceConfig) -> bool:
        return bool(source.agent) or all(each.has_workspace for each in self.harnesses_of(source))

    def plays(self, source: int) -> int:
        """How often each task is drawn in a row. Untrained ones meet every harness."""
        entry = self.tasks[source]
        return len(self.harnesses_of(entry)) if entry.eval or self.is_collecting else 1

    def harness_for(self, source: int, index: int) -> HarnessConfig:
        """Of the group that is drawn with this index."""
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
        """What stands before the first observation, to tell the model its effort."""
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
            train_zero_advantage=self.train.beta > 0,
            evaluating_per_engine=2 * (self.engine.max_batch or 64) * self.is_collecting,
        )
