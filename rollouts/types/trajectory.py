"""A stored trajectory and an update's batch, as the public API gives them."""

from typing import Any, Literal, TypedDict

from msgspec import Struct


class Message(TypedDict):
    role: str
    content: str


class Trajectory(Struct, frozen=True, kw_only=True):
    """A row of `rollover export`, whose columns docs/storage.md describes."""

    trajectory_id: str
    group_id: str
    task_id: str
    source: str
    outcome: Literal["trained", "no_signal", "collected", "failed", "dropped", "pending"]
    stop_reason: str | None
    raw_reward: float | None
    reward: float | None
    baseline: float | None
    advantage: float | None
    in_baseline: bool
    trained_at: int | None
    turns: int
    attempts: int
    segment_starts: list[int]
    token_ids: list[int]
    versions: list[int | None]
    logprobs: list[float | None]
    loss_mask: list[bool]
    messages: list[Message]
    turn_rewards: list[float]
    wait_seconds: list[float]
    task: dict[str, Any]
    env_seed: int
    budget_tokens: int | None = None
    teacher_logprobs: list[float | None] | None = None
    harness: str | None = None
    preamble: list[Message] | None = None
    summary_starts: list[int] | None = None
    sampling_seconds: list[float] | None = None
    judgement: dict[str, Any] | None = None
    timeline: list[dict[str, Any]] | None = None
    cut_turns: int | None = None
    reward_parts: dict[str, float] | None = None
    grader_output: str | None = None
    reward_code: str | None = None
    thinking_tokens: int | None = None
    turn_order: list[int] | None = None
    notes: list[str] | None = None
    routed_experts: list[bytes | None] | None = None

    def segments(self) -> list[slice]:
        """Returns a slice of the per-token lists for each segment, which is a whole context."""
        ends = [*self.segment_starts[1:], len(self.token_ids)]
        return list(map(slice, self.segment_starts, ends))


class Batch(Struct, frozen=True, kw_only=True):
    version: int
    """The version of the weights that the update started from."""
    trajectories: list[Trajectory]
    """The trajectories in the trainer's order, including those that had no signal."""
    sampled_tokens: int
    """The token count that the loss was divided by."""
