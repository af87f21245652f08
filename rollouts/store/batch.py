"""Reads the trajectories of an update that is under way, in the shape that its trainer wants."""

import json
from collections.abc import Mapping

from msgspec.structs import replace

from rollouts.config import Config
from rollouts.learn.examples import Example, Lesson
from rollouts.runs import Batch, Trajectory
from rollouts.scheduler.commands import Member, StartUpdate
from rollouts.store.records import Prompted, Sampled
from rollouts.store.rows import row_of
from rollouts.store.tables import View


def examples_of(view: View, update: StartUpdate) -> dict[int, Example]:
    """By trajectory. One that is not in the loss has none, and so costs no work."""
    return {e.trajectory: _example(view, e, update) for e in update.members if e.in_loss}


def lessons_of(view: View, examples: Mapping[int, Example], config: Config) -> dict[int, Lesson]:
    lessons = {}
    for number, example in examples.items() if config.teachers else ():
        source = config.tasks[view.group(view.trajectory(number).group).source]
        first, teacher = view.pieces(number)[0], config.teacher_of(source)
        assert isinstance(first, Prompted) and teacher is not None
        prompt, tokens = (first.text, len(first.token_ids)) if source.effort else (None, 0)
        lessons[number] = Lesson(
            teacher=teacher, example=example, prompt=prompt, prompt_tokens=tokens
        )
    return lessons


def batch_of(view: View, update: StartUpdate, taught: Mapping[int, list[float]]) -> Batch:
    """Each row is pending, but has the loss mask that it will have once it is trained."""
    trajectories = []
    for member in update.members:
        record = replace(
            view.trajectory(member.trajectory),
            trained_at=update.version,
            oldest_in_loss=update.oldest_version if member.in_loss else None,
            teacher_logprobs=taught.get(member.trajectory, []),
        )
        row = row_of(view, member.trajectory, record)
        trajectories.append(Trajectory(**row | {"task": json.loads(row["task"])}))
    return Batch(
        version=update.version, trajectories=trajectories, sampled_tokens=update.sampled_tokens
    )


def _example(view: View, member: Member, update: StartUpdate) -> Example:
    example = Example(token_ids=[], targets=[], logprobs=[], advantage=member.advantage)
    fresh = 0
    for piece in view.pieces(member.trajectory):
        start = len(example.token_ids)
        example.token_ids.extend(piece.token_ids)
        if isinstance(piece, Sampled) and piece.version >= update.oldest_version:
            example.targets.extend(range(start, len(example.token_ids)))
            example.logprobs.extend(piece.logprobs)
            fresh += len(piece.token_ids) * (piece.version == update.version)
    return replace(example, fresh=fresh)
