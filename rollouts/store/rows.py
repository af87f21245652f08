"""A trajectory as one row of a table: the shape of the Parquet files and of `export`."""

import json
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import to_builtins

from rollouts.store.records import TrajectoryRecord
from rollouts.store.tables import View
from rollouts.store.timeline import timeline_of
from rollouts.types.pieces import (
    Branched,
    Grading,
    Piece,
    Prompted,
    Rewritten,
    Sampled,
    Stepped,
    SummaryAsked,
    by_branch,
)

JSON_COLUMNS = ("task", "judgement", "reward_parts")
BATCH_TOKENS = 500_000
"""Rows are converted this many tokens at a time, which bounds the memory that it takes."""
ROW_TOKENS = 200
"""What the rest of a row costs, as a number of tokens."""
TOKEN_BYTES = 64
"""About what a token costs without its routing."""

_MESSAGES = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))
TIMELINE = pa.list_(
    pa.struct({"doing": pa.string(), "start_s": pa.float64(), "end_s": pa.float64()})
)
SCHEMA = pa.schema(
    {
        "trajectory_id": pa.string(),
        "group_id": pa.string(),
        "task_id": pa.string(),
        "source": pa.string(),
        "outcome": pa.string(),
        "stop_reason": pa.string(),
        "raw_reward": pa.float64(),
        "reward": pa.float64(),
        "baseline": pa.float64(),
        "advantage": pa.float64(),
        "in_baseline": pa.bool_(),
        "trained_at": pa.int64(),
        "turns": pa.int64(),
        "attempts": pa.int64(),
        "segment_starts": pa.list_(pa.int32()),
        "token_ids": pa.list_(pa.int32()),
        "versions": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "loss_mask": pa.list_(pa.bool_()),
        "messages": _MESSAGES,
        "turn_rewards": pa.list_(pa.float64()),
        "wait_seconds": pa.list_(pa.float32()),
        "task": pa.string(),
        "env_seed": pa.int64(),
        "budget_tokens": pa.int64(),
        "teacher_logprobs": pa.list_(pa.float32()),
        "harness": pa.string(),
        "preamble": _MESSAGES,
        "summary_starts": pa.list_(pa.int32()),
        "sampling_seconds": pa.list_(pa.float32()),
        "judgement": pa.string(),
        "timeline": TIMELINE,
        "cut_turns": pa.int64(),
        "reward_parts": pa.string(),
        "grader_output": pa.string(),
        "reward_code": pa.string(),
        "thinking_tokens": pa.int64(),
        "turn_order": pa.list_(pa.int32()),
        "notes": pa.list_(pa.string()),
        "routed_experts": pa.list_(pa.binary()),
    }
)


def decoded(row: dict[str, Any]) -> dict[str, Any]:
    """Returns the row with its JSON columns parsed."""
    return row | {name: json.loads(row[name] or "null") for name in JSON_COLUMNS}


def row_batches(view: View, trajectories: Iterable[int]) -> Iterator[pa.RecordBatch]:
    for rows in row_chunks(view, trajectories, BATCH_TOKENS):
        yield pa.RecordBatch.from_pylist(rows, SCHEMA)


def row_chunks(
    view: View, trajectories: Iterable[int], size: int
) -> Iterator[list[dict[str, Any]]]:
    rows, tokens = [], 0
    for trajectory in trajectories:
        rows.append(stored_row(view, trajectory, view.trajectory(trajectory)))
        tokens += ROW_TOKENS + len(rows[-1]["token_ids"])
        tokens += sum(map(len, filter(None, rows[-1]["routed_experts"] or ()))) // TOKEN_BYTES
        if tokens >= size:
            yield rows
            rows, tokens = [], 0
    if rows:
        yield rows


def stored_row(view: View, trajectory: int, record: TrajectoryRecord) -> dict[str, Any]:
    group = view.group(record.group)
    in_time = view.pieces(trajectory)
    content = content_of(pieces := by_branch(in_time))
    oldest = record.oldest_in_loss
    mask: list[bool] = []
    for piece in pieces:
        is_in_loss = isinstance(piece, Sampled) and oldest is not None and piece.version >= oldest
        mask += [is_in_loss] * len(piece.token_ids)
    bounds = pairwise([*content["segment_starts"], len(mask)]) if record.max_context else ()
    for start, end in bounds:
        mask[start + record.max_context : end] = [False] * (end - start - record.max_context)
    cuts = [each.is_cut for each in pieces if isinstance(each, Stepped)]
    grading = last_grading(in_time)
    of_functions = (
        grading.function_parts if record.function_parts is None else record.function_parts
    )
    parts = grading.parts | of_functions
    scores = record.teacher_logprobs
    taught = iter(np.frombuffer(scores, "<f4").tolist() if isinstance(scores, bytes) else scores)
    return content | {
        "trajectory_id": f"t{trajectory}",
        "group_id": f"g{record.group}",
        "task_id": group.task.id,
        "source": group.source_name,
        "outcome": record.outcome.value,
        "stop_reason": record.stop_reason,
        "raw_reward": record.reward if record.raw_reward is None else record.raw_reward,
        "reward": record.reward,
        "baseline": record.baseline,
        "advantage": record.advantage,
        "in_baseline": record.in_baseline,
        "trained_at": record.trained_at,
        "turns": len(content["turn_rewards"]),
        "cut_turns": None if None in cuts else sum(map(bool, cuts)),
        "reward_parts": json.dumps(parts) if parts else None,
        "grader_output": grading.output,
        "reward_code": record.reward_code,
        "thinking_tokens": None if None in cuts else thinking_tokens(pieces),
        "turn_order": _turn_order(in_time),
        "notes": [e.note for e in in_time if isinstance(e, Stepped) and e.note] or None,
        "routed_experts": _routed_experts(pieces),
        "attempts": record.attempt,
        "harness": group.harness or None,
        "loss_mask": mask,
        "task": group.task.row,
        "judgement": record.judgement,
        "env_seed": group.env_seed,
        "budget_tokens": group.budget_tokens,
        "teacher_logprobs": [next(taught) if each else None for each in mask]
        if record.teacher_logprobs
        else None,
        "timeline": None
        if record.started_s is None
        else to_builtins(timeline_of(in_time, record.started_s, record.ended_s)),
    }


def thinking_tokens(pieces: Iterable[Piece]) -> int:
    return sum(each.thinking_tokens for each in pieces if isinstance(each, Stepped))


def _turn_order(pieces: Sequence[Piece]) -> list[int] | None:
    """The row's turns, by their numbers, as they were completed. None without branches."""
    if not any(each.branch for each in pieces):
        return None
    branches = [each.branch for each in pieces if isinstance(each, Stepped)]
    in_row = sorted(range(len(branches)), key=branches.__getitem__)
    return sorted(range(len(branches)), key=in_row.__getitem__)


def _routed_experts(pieces: Sequence[Piece]) -> list[bytes | None] | None:
    if not any(isinstance(each, Sampled) and each.routing for each in pieces):
        return None
    tokens: list[bytes | None] = []
    for piece in pieces:
        tokens += [None] * len(piece.token_ids)
        if isinstance(piece, Sampled) and piece.routing:
            tokens[-len(piece.routing) :] = [each or None for each in piece.routing]
    return tokens


def last_grading(pieces: Sequence[Piece]) -> Grading:
    """Returns the episode's final grading, or an empty one if it has not been graded."""
    last = pieces[-1] if pieces else None
    return last.grading if isinstance(last, Stepped) and last.grading else Grading()


def turn_spans(row: Mapping[str, Any]) -> Iterator[tuple[int, slice]]:
    """Yields each turn's segment start and the slice of its sampled tokens. Skips summaries."""
    start, segments, summaries = 0, row["segment_starts"], set(row["summary_starts"] or ())
    for is_read, run in groupby(row["versions"], key=lambda each: each is None):
        end = start + sum(1 for _ in run)
        if not (is_read or start in summaries):
            yield segments[bisect(segments, start) - 1], slice(start, end)
        start = end


def content_of(pieces: list[Piece]) -> dict[str, list[Any]]:
    names = ("token_ids", "versions", "logprobs", "messages", "turn_rewards", "wait_seconds")
    content: dict[str, list[Any]] = {name: [] for name in (*names, "preamble", "sampling_seconds")}
    content |= {"segment_starts": [0], "summary_starts": []}
    for piece in by_branch(pieces):
        count = len(piece.token_ids)
        if isinstance(piece, Branched) and not content["messages"][-1]["content"]:
            content["messages"][-1]["content"] = piece.text
        if isinstance(piece, Branched | Rewritten):
            content["segment_starts"].append(len(content["token_ids"]))
        content["token_ids"] += piece.token_ids
        content["versions"] += [piece.version if isinstance(piece, Sampled) else None] * count
        content["logprobs"] += piece.logprobs if isinstance(piece, Sampled) else [None] * count
        if isinstance(piece, SummaryAsked):
            content["summary_starts"].append(len(content["token_ids"]))
        if isinstance(piece, Prompted | Stepped):
            content["wait_seconds"].append(piece.waited_s)
        if isinstance(piece, Prompted):
            content["preamble"] = [{"role": e.role, "content": e.content} for e in piece.preamble]
            content["messages"].append({"role": "user", "content": piece.text})
        elif isinstance(piece, Stepped):
            content["messages"].append({"role": "assistant", "content": piece.action})
            content["messages"].append({"role": "user", "content": piece.observation})
            content["turn_rewards"].append(piece.reward)
            content["sampling_seconds"].append(piece.sampled_s)
    return content
