"""Reads a stored run from Python, during it or after. This module is public.

Both functions stream, so memory does not grow with the run. Neither imports torch or Ray.
"""

from collections.abc import Collection, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypedDict

from msgspec import Struct

from rollouts.errors import InputError
from rollouts.store.database import Database
from rollouts.store.reader import open_run, read_run
from rollouts.store.records import UpdateRecord
from rollouts.store.rows import decoded
from rollouts.store.run_dir import RunDir
from rollouts.store.scan import all_batches

__all__ = ["Batch", "InputError", "Message", "Trajectory", "read_batches", "read_trajectories"]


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

    def segments(self) -> list[slice]:
        """Of the four token lists. Each is a whole context, to be given to a model by itself."""
        ends = [*self.segment_starts[1:], len(self.token_ids)]
        return list(map(slice, self.segment_starts, ends))


class Batch(Struct, frozen=True, kw_only=True):
    version: int
    """The version that its update started from."""
    trajectories: list[Trajectory]
    """In the order in which the trainer had them, with those that had no signal."""
    sampled_tokens: int
    """What the loss was divided by."""


def read_trajectories(run_dir: str | PathLike[str]) -> Iterator[Trajectory]:
    """Every trajectory once, pending ones too. Raises `InputError` if the run cannot be read."""
    place = RunDir(Path(run_dir))
    with open_run(place) as database:
        yield from _trajectories(place, database)


def read_batches(run_dir: str | PathLike[str]) -> Iterator[Batch]:
    """The batch of each update that had been made as reading began, in order."""
    place = RunDir(Path(run_dir))
    with read_run(place) as view:
        updates = view.updates()
    yield from batches_of(place, updates)


def batches_of(run_dir: RunDir, updates: Sequence[UpdateRecord]) -> Iterator[Batch]:
    with open_run(run_dir, verify=()) as database:
        wanted = {number for update in updates for number in update.trajectories}
        stream = _trajectories(run_dir, database, wanted)
        early: dict[str, Trajectory] = {}  # files follow the updates, so few come before their turn
        for update in updates:
            names = [f"t{number}" for number in update.trajectories]
            for name in names:
                while name not in early:
                    if (found := next(stream, None)) is None:
                        raise InputError(f"{run_dir.path}: {name} was trained, but is not stored.")
                    early[found.trajectory_id] = found
            yield Batch(
                version=update.version - 1,
                trajectories=[early.pop(name) for name in names],
                sampled_tokens=update.sampled_tokens,
            )


def _trajectories(
    run_dir: RunDir, database: Database, only: Collection[int] | None = None
) -> Iterator[Trajectory]:
    for batch in all_batches(run_dir, database, list(Trajectory.__struct_fields__), only):
        for row in batch.to_pylist():
            yield Trajectory(**decoded(row))
