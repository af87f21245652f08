"""Reads the trajectories of an update, in the shape that its trainer wants."""

from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter

import numpy as np
from msgspec.structs import replace

from rollouts.config.schema import Config, TrainConfig
from rollouts.scheduler.advantages import MIN_ADVANTAGE
from rollouts.scheduler.commands import StartUpdate
from rollouts.store.records import UpdateRecord
from rollouts.store.rows import decoded, stored_row
from rollouts.store.tables import View
from rollouts.types.examples import Example, ScoreRequest, Segment, joined_routing
from rollouts.types.pieces import Piece, Prompted, Sampled, SegmentStart, by_branch
from rollouts.types.trajectory import Batch, Trajectory


@dataclass
class SegmentTokens:
    """A segment as arrays. All but `token_ids` have an entry for each sampled token."""

    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    positions: "array[int]" = field(default_factory=lambda: array("i"))
    versions: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    routing: list[bytes] = field(default_factory=list)
    """It may end before the last token."""

    def add(self, piece: Piece) -> None:
        if isinstance(piece, Sampled):
            places = np.arange(len(piece.token_ids), dtype=np.int32) + len(self.token_ids)
            self.positions.frombytes(places.tobytes())
            self.versions += array("i", [piece.version]) * len(places)
            self.logprobs += array("f", piece.logprobs)
            if piece.routing:
                self.routing += [b""] * (len(self.positions) - len(self.routing))
                self.routing[-len(piece.routing) :] = piece.routing
        self.token_ids += array("i", piece.token_ids)

    def example(self, advantage: float, update: StartUpdate, place: int) -> Example:
        first = bisect_left(self.versions, update.oldest_version)  # versions never go back
        unknown = [b""] * (len(self.positions) - len(self.routing)) if self.routing else []
        return Example(
            token_ids=self.token_ids,
            targets=self.positions[first:],
            logprobs=self.logprobs[first:],
            advantage=advantage,
            ages=_ages(self.versions[first:], update.version),
            routing=joined_routing([*self.routing, *unknown][first:]),
            trajectory=place,
        )


def _ages(versions: Sequence[int], version: int) -> "array[int]":
    return array("H", (version - np.asarray(versions)).clip(0, 2**16 - 1).astype("H").tobytes())


def read_segments(view: View, trajectory: int) -> list[SegmentTokens]:
    segments: list[SegmentTokens] = []
    for piece in by_branch(view.pieces(trajectory)):
        if isinstance(piece, SegmentStart):
            segments.append(SegmentTokens())
        segments[-1].add(piece)
    return segments


def examples_of(
    segments: Sequence[SegmentTokens], place: int, update: StartUpdate, max_context: int = 0
) -> dict[Segment, Example]:
    """The examples of the member at `place`. Segments with no token in the loss are left out."""
    member = update.members[place]
    return {
        (member.trajectory, number): example
        for number, segment in enumerate(segments if member.in_loss else ())
        if (example := segment.example(member.advantage, update, place).within(max_context)).targets
    }


def score_requests_of(
    view: View, examples: Mapping[Segment, Example], config: Config
) -> dict[Segment, ScoreRequest]:
    score_requests = {}
    for segment, example in examples.items() if config.teachers else ():
        source = config.tasks[view.group(view.trajectory(segment[0]).group).source]
        first, teacher = view.pieces(segment[0])[0], config.teacher_of(source)
        assert isinstance(first, Prompted) and teacher is not None
        prompt, old = first.unprefaced_ids, len(first.token_ids)
        if prompt and tuple(example.token_ids[:old]) == first.token_ids:  # a sub-agent's is not
            targets = [each + len(prompt) - old for each in example.targets]
            example = Example(token_ids=[*prompt, *example.token_ids[old:]], targets=targets)
        score_requests[segment] = ScoreRequest(
            teacher=teacher, example=replace(example, routing=b"")
        )
    return score_requests


def scores_by_trajectory(scores: Mapping[Segment, Sequence[float]]) -> dict[int, bytes]:
    """Joins the teachers' log-probabilities of each trajectory's segments, as a record has them."""
    return {
        trajectory: b"".join(np.asarray(scores[each], "<f4").tobytes() for each in segments)
        for trajectory, segments in groupby(sorted(scores), key=itemgetter(0))
    }


def segment_examples(row: Trajectory, oldest_version: int = 0) -> list[Example]:
    """Returns an example for each segment of a row with a token of `oldest_version` or later."""
    examples = []
    for part in row.segments():
        places = enumerate(versions := row.versions[part])
        targets = [
            at for at, version in places if version is not None and version >= oldest_version
        ]
        logprobs, taught = row.logprobs[part], (row.teacher_logprobs or [])[part]
        routing = (row.routed_experts or [])[part]
        example = Example(
            routing=joined_routing([routing[at] for at in targets] if routing else ()),
            token_ids=row.token_ids[part],
            targets=targets,
            logprobs=[logprobs[at] or 0.0 for at in targets],
            advantage=row.advantage or 0.0,
            teacher_logprobs=[taught[at] or 0.0 for at in targets] if taught else [],
            ages=_ages([versions[at] or 0 for at in targets], row.trained_at or 0),
        )
        examples += [example] * bool(targets)
    return examples


def examples_again(
    update: UpdateRecord, batch: Batch, config: Config, train: TrainConfig
) -> list[Example]:
    """Rebuilds the examples of a committed update. A skipped step has none."""
    oldest = config.schedule.oldest_trainable(batch.version)
    examples = (
        replace(example.within(update.max_context), trajectory=place)
        for place, each in enumerate([] if update.metrics.skipped else batch.trajectories)
        if each.teacher_logprobs
        or train.trains_zero_advantage
        or abs(each.advantage or 0) >= MIN_ADVANTAGE
        for example in segment_examples(each, oldest)
    )
    return [each for each in examples if each.targets]


def batch_of(view: View, update: StartUpdate, taught: Mapping[int, bytes]) -> Batch:
    """Builds an update's batch. Its rows are still pending, but have their final loss masks."""
    trajectories, max_context = [], view.status().max_context
    for member in update.members:
        record = replace(
            view.trajectory(member.trajectory),
            trained_at=update.version,
            oldest_in_loss=update.oldest_version if member.in_loss else None,
            max_context=max_context,
            teacher_logprobs=taught.get(member.trajectory, b""),
        )
        row = stored_row(view, member.trajectory, record)
        trajectories.append(Trajectory(**decoded(row)))
    return Batch(
        version=update.version, trajectories=trajectories, sampled_tokens=update.sampled_tokens
    )
