"""Calls reward functions on stored trajectories: a whole group's, or again after an edit."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from rollouts.config.sources.files import PromptSource
from rollouts.rewards.conventions import Submission
from rollouts.rewards.functions import RewardFunctions
from rollouts.store.records import Reward
from rollouts.store.rows import last_grading
from rollouts.types.pieces import Piece, Stepped


class Finished(NamedTuple):
    submission: Submission
    other_reward: float
    """The trajectory's reward from everything except the reward functions."""


def finished(trajectories: Iterable[Sequence[Piece]]) -> list[Finished] | None:
    """Reads each trajectory's stored submission. Returns None if any of them has none."""
    found = []
    for pieces in trajectories:
        if not (grading := last_grading(pieces)).submission:
            return None
        total = sum(each.reward for each in pieces if isinstance(each, Stepped))
        submission = msgspec.msgpack.decode(grading.submission, type=Submission)
        found.append(Finished(submission, total - grading.by_functions))
    return found


async def rewards_of(
    members: Sequence[Finished], source: PromptSource, functions: RewardFunctions
) -> list[Reward | None]:
    """Returns None for a member that every reward skips. Raises `EnvError` if a function fails."""
    scores = await functions.scores([each.submission for each in members])
    has_others = len(source.functions) < len(source.rewards)
    return [
        Reward(member.other_reward + (score.value or 0.0), None, score.value or 0.0, score.parts)
        if has_others or score.value is not None
        else None
        for member, score in zip(members, scores, strict=True)
    ]
