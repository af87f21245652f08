"""Reads the trajectories of an update, in the shape that its trainer wants."""

from array import array
from collections.abc import Mapping

from msgspec.structs import replace

from rollouts.config.schema import Config, TrainConfig
from rollouts.scheduler.advantages import MIN_ADVANTAGE
from rollouts.scheduler.commands import Member, StartUpdate
from rollouts.store.records import UpdateRecord
from rollouts.store.rows import decoded, stored_row
from rollouts.store.tables import View
from rollouts.types.examples import Example, ScoreRequest, Segment
from rollouts.types.pieces import Piece, Prompted, Rewritten, Sampled
from rollouts.types.trajectory import Batch, Trajectory


def examples_of(view: View, update: StartUpdate, max_context: int = 0) -> dict[Segment, Example]:
    """Returns an update's examples in order. Segments with no token in the loss are left out."""
    return {
        (member.trajectory, number): example
        for member in update.members
        if member.in_loss
        for number, whole in enumerate(_examples(view, member, update))
        if (example := whole.within(max_context)).targets
    }


def score_requests_of(
    view: View, examples: Mapping[Segment, Example], config: Config
) -> dict[Segment, ScoreRequest]:
    score_requests = {}
    for segment, example in examples.items() if config.teachers else ():
        source = config.tasks[view.group(view.trajectory(segment[0]).group).source]
        first, teacher = view.pieces(segment[0])[0], config.teacher_of(source)
        assert isinstance(first, Prompted) and teacher is not None
        if prompt := first.unprefaced_ids:  # every segment begins with the prompt
            old = len(first.token_ids)
            targets = [each + len(prompt) - old for each in example.targets]
            example = Example(token_ids=[*prompt, *example.token_ids[old:]], targets=targets)
        score_requests[segment] = ScoreRequest(teacher=teacher, example=example)
    return score_requests


def segment_examples(row: Trajectory, oldest_version: int = 0) -> list[Example]:
    """Returns an example for each segment of a row with a token of `oldest_version` or later."""
    examples = []
    for part in row.segments():
        places = enumerate(row.versions[part])
        targets = [
            at for at, version in places if version is not None and version >= oldest_version
        ]
        logprobs, taught = row.logprobs[part], (row.teacher_logprobs or [])[part]
        example = Example(
            token_ids=row.token_ids[part],
            targets=targets,
            logprobs=[logprobs[at] or 0.0 for at in targets],
            advantage=row.advantage or 0.0,
            teacher_logprobs=[taught[at] or 0.0 for at in targets] if taught else [],
        )
        examples += [example] * bool(targets)
    return examples


def examples_again(
    update: UpdateRecord, batch: Batch, config: Config, train: TrainConfig
) -> list[Example]:
    """Rebuilds the examples of a committed update. A skipped step has none."""
    oldest = config.schedule.oldest_trainable(batch.version)
    examples = (
        example.within(update.max_context)
        for each in ([] if update.metrics.skipped else batch.trajectories)
        if each.teacher_logprobs or train.beta > 0 or abs(each.advantage or 0) >= MIN_ADVANTAGE
        for example in segment_examples(each, oldest)
    )
    return [each for each in examples if each.targets]


def batch_of(view: View, update: StartUpdate, taught: Mapping[int, list[float]]) -> Batch:
    """Builds an update's batch. Its rows are still pending, but have their final loss masks."""
    trajectories, max_context = [], view.status().max_context
    for member in update.members:
        record = replace(
            view.trajectory(member.trajectory),
            trained_at=update.version,
            oldest_in_loss=update.oldest_version if member.in_loss else None,
            max_context=max_context,
            teacher_logprobs=taught.get(member.trajectory, []),
        )
        row = stored_row(view, member.trajectory, record)
        trajectories.append(Trajectory(**decoded(row)))
    return Batch(
        version=update.version, trajectories=trajectories, sampled_tokens=update.sampled_tokens
    )


def _examples(view: View, member: Member, update: StartUpdate) -> list[Example]:
    segments: list[list[Piece]] = []
    for piece in view.pieces(member.trajectory):
        if isinstance(piece, Prompted | Rewritten):
            segments.append([])
        segments[-1].append(piece)
    return [_example(pieces, member.advantage, update) for pieces in segments]


def _example(pieces: list[Piece], advantage: float, update: StartUpdate) -> Example:
    token_ids, targets, logprobs, fresh = array("i"), array("i"), array("f"), 0
    for piece in pieces:
        start = len(token_ids)
        token_ids.extend(piece.token_ids)
        if isinstance(piece, Sampled) and piece.version >= update.oldest_version:
            targets.extend(range(start, len(token_ids)))
            logprobs.extend(piece.logprobs)
            fresh += len(piece.token_ids) * (piece.version == update.version)
    return Example(
        token_ids=token_ids, targets=targets, logprobs=logprobs, advantage=advantage, fresh=fresh
    )
