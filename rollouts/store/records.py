"""What a run keeps in LMDB, as MessagePack maps.

Records are stored by field name, so a field with a default can be added without a new format.
"""

from enum import StrEnum

from msgspec import Raw, Struct, field

from rollouts.base.durable import Fingerprint
from rollouts.config.code_versions import RewardCode
from rollouts.config.schema import TrainConfig
from rollouts.scheduler.ledger import Ledger, Outcome
from rollouts.store.breakdown import Breakdown
from rollouts.store.pace import Pace, Period
from rollouts.types.examples import BatchFacts, StepMetrics
from rollouts.types.kv_counters import KvCounters
from rollouts.types.memory_plan import MemoryPlan
from rollouts.types.pieces import (
    GradingProblem,
)
from rollouts.types.step_times import StepTimes
from rollouts.types.tasks import Task

FORMAT = 2
"""The store's format. Format 1 checkpointed every update; its records need no conversion."""


class Reward(Struct, frozen=True):
    """A finished trajectory's reward, before any effort penalty."""

    value: float
    judgement: str | None = None
    by_functions: float | None = None
    function_parts: dict[str, float] | None = None
    """This and `by_functions` are set only if reward functions were called after the episode."""


class RewardSetup(Struct, frozen=True):
    """What was found out about the sources' rewards as the run last started or resumed."""

    code: tuple[RewardCode, ...] = ()
    """The checksums of each source's reward code. Empty in a run that predates this record."""
    by_group: tuple[int, ...] = ()
    """The sources whose functions compare siblings."""


class GroupRecord(Struct, kw_only=True):
    source: int
    source_name: str
    task: Task
    env_seed: int
    harness: str = ""
    is_eval: bool = False
    data_source: str | None = None
    budget_tokens: int | None = None
    """A member that samples more is penalized."""
    prompts: set[int] = set()
    """A checksum of each distinct first observation that its members have had."""
    members: list[int] = []
    """The members that are still in LMDB. The group's record is deleted with the last of them."""


class TrajectoryRecord(Struct, kw_only=True):
    group: int
    attempt: int
    outcome: Outcome = Outcome.PENDING
    stop_reason: str | None = None
    reward: float | None = None
    raw_reward: float | None = None
    """The reward before the effort penalty. None unless the penalty replaced it."""
    baseline: float | None = None
    advantage: float | None = None
    in_baseline: bool = False
    trained_at: int | None = None
    oldest_in_loss: int | None = None
    """Once trained: the oldest version whose tokens were in the loss."""
    max_context: int = 0
    """Once trained: how many tokens of each segment could be in the loss. 0 means no limit."""
    teacher_logprobs: bytes | list[float] = b""
    """Once distilled: the teacher's log-probability of each token in the loss. They are written as
    little-endian float32, and a store may also have them as a list."""
    judgement: str | None = None
    """As JSON: its group's rubric, and the comparisons that it was in."""
    reward_code: str | None = None
    by_functions: float | None = None
    function_parts: dict[str, float] | None = None
    """This and `by_functions` override the last turn's, if reward functions ran after it."""
    started_s: float | None = None
    """When this attempt started, on the run's clock."""
    ended_s: float | None = None


class JournalEntry(Struct, frozen=True):
    """An event and its commands, left encoded so that any scheduler revision can open them."""

    time: float
    event: Raw
    commands: Raw


class SchedulerSnapshot(Struct, frozen=True):
    events: int
    """How many of the journal's events the snapshot includes."""
    state: bytes


class StoredFile(Struct, frozen=True):
    path: str
    """The path, relative to the run's directory."""
    fingerprint: Fingerprint


class UpdateRecord(Struct, frozen=True, kw_only=True):
    version: int
    """The version that the update produced."""
    trajectories: tuple[int, ...]
    mean_reward: float
    """The mean over this batch, and the batches without signal since the previous update."""
    sampled_tokens: int
    timely_tokens: int
    elapsed_s: float
    train_s: float
    metrics: StepMetrics
    train: TrainConfig
    """The settings used, with threads and micro-batch size, which bit-exact replay needs."""
    max_context: int = 0
    planned_updates: int = 0
    """The run's `updates` at the time, which the learning rate's schedule depends on."""
    by_source: dict[str, Breakdown] = {}
    """What ended since the update before, for each source and each "source/data_source"."""

    @property
    def facts(self) -> BatchFacts:
        return BatchFacts(len(self.trajectories), self.version, self.planned_updates)


class PassRate(Struct, frozen=True):
    k: int
    rate: float
    standard_error: float | None


class EvaluationTally(Struct):
    """One source's part of the evaluation that is under way."""

    unfinished: dict[str, list[float | None]] = {}
    """The rewards so far of each group that has samples left."""
    by_passes: dict[int, int] = {}
    """How many tasks have had so many samples pass."""
    total: float = 0.0
    squares: float = 0.0
    """This and `total` are sums over the tasks' mean rewards."""


class EvaluationRecord(Struct, frozen=True, kw_only=True):
    version: int
    source: str
    mean_reward: float | None
    """The mean, counting a failure as 0, or as the source's lowest reward so far if lower."""
    finished: int
    failed: int
    standard_error: float | None = None
    pass_at: tuple[PassRate, ...] = ()


class EngineRecord(Struct, frozen=True, kw_only=True):
    engine: int
    node: str
    threads: int
    sampled_tokens: int


class Timings(Struct, kw_only=True):
    """What the simulator is calibrated on, and the report draws."""

    token_bytes: int = 0
    """The size of one token's KV."""
    plan: MemoryPlan | None = None
    host_pool_bytes: int = 0
    steps: dict[int, StepTimes] = {}
    """The step times of each engine, by its number."""
    engines: list[EngineRecord] = []
    """The engines that were alive when last checked."""
    loads: int = 0
    load_s: float = 0.0
    """The total time from the end of each update until every engine sampled again."""
    periods: list[Period] = []
    setups: list[tuple[float, float]] = []
    """For each driver: when it started, and when it began to sample."""


class ToolCounts(Struct):
    count: int = 0
    errors: int = 0
    last_error: str = ""


class SourceCounts(Struct):
    finished: int = 0
    lowest: float = 0.0
    highest: float = 0.0
    graded_replies: int = 0
    stated_answers: int = 0
    problems: dict[GradingProblem, int] = {}
    parts: dict[str, tuple[int, float]] = {}
    """The count and the sum of each part of the reward."""


class LearningCounts(Struct):
    """Counts that show whether the run is learning what its user intended."""

    turns: int = 0
    tools: dict[str, ToolCounts] = {}
    sources: dict[str, SourceCounts] = {}
    since_update: dict[str, Breakdown] = {}
    evaluating: dict[str, EvaluationTally] = {}
    unplotted_count: int = 0
    unplotted_reward: float = 0.0
    """The total reward of settled trajectories that no update's mean includes yet."""


class RunState(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"
    KILLED = "killed"
    """Never stored. A reader reports it when the state is `running` and no driver is alive."""


class WriterStatus(Struct, kw_only=True):
    """How a model that writes a source's tasks is doing, since the run last started."""

    kept: int = 0
    drafts: int = 0
    tokens: int = 0
    missed: int = 0
    """The draws that wanted a task of the model's, and found none ready."""
    problem: str = ""
    has_ended: bool = False


class Status(Struct, kw_only=True):
    state: RunState = RunState.RUNNING
    reason: str | None = None
    version: int = 0
    updates: int
    ledger: Ledger = field(default_factory=Ledger)
    carried: int = 0
    kv: KvCounters = field(default_factory=KvCounters)
    sampled_tokens: int = 0
    masked_tokens: int = 0
    """Sampled tokens that were past `max_staleness` when their batch was taken."""
    unlike_groups: int = 0
    """Groups whose members got different first observations from the same seed."""
    last_failure: str | None = None
    mean_reward: float | None = None
    cut_turns: int = 0
    tool_errors: int = 0
    stop_reasons: dict[str, int] = {}
    signs: LearningCounts = field(default_factory=LearningCounts)
    elapsed_s: float = 0.0
    setup_s: float = 0.0
    """The part of `elapsed_s` before sampling began."""
    timely_tokens: int = 0
    goodput: float = 0.0
    """`timely_tokens` per second, from the start of sampling to the end of the latest update."""
    concurrency: int = 0
    max_context: int = 0
    staged_bytes: int = 0
    """Of weights that were copied to other nodes for their engines."""
    resumes: int = 0
    replaced: dict[str, int] = {}
    """How many actors of each kind have died, and been replaced."""
    writers: dict[str, WriterStatus] = {}
    """By the name of the source."""
    evaluations: list[EvaluationRecord] = []
    id: str = ""
    """A random id, which labels what the run creates on shared servers."""
    setting_up: str | None = None
    """What the driver is doing, until sampling begins."""
    pace: Pace | None = None
