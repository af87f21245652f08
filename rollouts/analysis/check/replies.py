"""Plays a source's real episode loop, with the model's turns taken from a file.

It needs the model's tokenizer, but no weights and no Ray.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollouts.agent.env_factory import EnvFactory
from rollouts.agent.orders import StartEpisode
from rollouts.analysis.scripted import play_scripted
from rollouts.base.errors import InputError
from rollouts.base.seeds import derive_seed
from rollouts.config.schema import Config
from rollouts.inference.protocol import Request
from rollouts.models.chat import ChatFormat
from rollouts.models.files import model_folder
from rollouts.models.loading import end_token_ids, load_tokenizer, model_context
from rollouts.rewards.functions import NO_VALUE
from rollouts.rewards.grader import Grader
from rollouts.rewards.stored import Finished, finished, rewards_of
from rollouts.scheduler.config import Count
from rollouts.scheduler.events import AttemptFailed
from rollouts.store.records import Reward
from rollouts.store.rows import content_of, last_grading
from rollouts.tasks.files.reader import read_rows
from rollouts.types.pieces import SegmentStart, Stepped
from rollouts.types.tasks import EnvError, Task

_SHAPE = '{"row": 0, "replies": ["a whole turn", {"text": "a cut one", "cut": true}]}'


class ScriptedTurn(Struct, frozen=True):
    text: str
    cut: bool = False


class Script(Struct, frozen=True):
    row: Count
    replies: list[str | ScriptedTurn]
    place: str = ""


class Played(Struct, frozen=True):
    row: int
    reward: float | None
    """None if the episode failed, or ran out of replies."""
    stop_reason: str
    turns: int
    messages: list[dict[str, str]]
    context: str
    cut_turns: int = 0
    reward_parts: dict[str, float] = {}
    grader_output: str | None = None


def read_scripts(file: Path) -> list[Script]:
    scripts = []
    for row in read_rows(file, ["row"]):
        try:
            scripts.append(msgspec.convert(row.value | {"place": row.place}, Script, strict=False))
        except msgspec.ValidationError as error:
            raise InputError(f"{row.place}: {error}. Write each line as {_SHAPE}.") from error
    return scripts


async def play_scripts(
    config: Config, scripts: list[tuple[Script, Task, bytes]], has_group_reward: bool
) -> list[Played]:
    """Plays each script on its task. For a group reward, the scripts of one row form a group."""
    folder = model_folder(config.model.name, weights=False)
    chat = ChatFormat(load_tokenizer(folder), end_token_ids(folder))
    limit = min(filter(None, (config.sampling.max_context, model_context(folder), 2**20)))
    factory = EnvFactory(config, chat, "check")
    try:
        played = [
            await _play(config, factory, chat, limit, *each, has_group_reward) for each in scripts
        ]
        return (
            await _graded_by_row(played, factory.graders[0])
            if has_group_reward
            else [e for e, _ in played]
        )
    finally:
        await factory.close()


async def _graded_by_row(
    played: list[tuple[Played, list[Finished] | None]], grader: Grader
) -> list[Played]:
    graded, groups = [each for each, _ in played], defaultdict[int, dict[int, Finished]](dict)
    for place, (each, stored) in enumerate(played):
        if stored:
            groups[each.row][place] = stored[0]
    for group in groups.values():
        rewards: Sequence[Reward | None]
        try:
            rewards, failure = (
                await rewards_of([*group.values()], grader.source, grader.functions),
                NO_VALUE,
            )
        except EnvError as error:
            rewards, failure = [None] * len(group), str(error)
        for place, reward in zip(group, rewards, strict=True):
            if reward:
                parts = graded[place].reward_parts | (reward.function_parts or {})
                graded[place] = replace(graded[place], reward=reward.value, reward_parts=parts)
            else:
                graded[place] = replace(graded[place], reward=None, stop_reason=failure)
    return graded


async def _play(
    config: Config,
    factory: EnvFactory,
    chat: ChatFormat,
    max_context: int,
    script: Script,
    task: Task,
    bundle: bytes,
    has_group_reward: bool,
) -> tuple[Played, list[Finished] | None]:
    start = StartEpisode(
        trajectory=0,
        engine=0,
        source=0,
        sampling_seed=0,
        attempt=1,
        rank=(),
        task=task,
        env_seed=derive_seed(config.seed, "check", script.row, bits=31),
        harness=config.harnesses_of(config.tasks[0])[0],
        bundle=bundle,
        has_group_reward=has_group_reward,
        preface=config.preface(config.tasks[0]),
    )
    replies = iter(script.replies)

    def next_turn(request: Request) -> tuple[list[int], int]:
        if (reply := next(replies, None)) is None:
            raise EnvError("the episode goes on, and its line has no reply left")
        turn = ScriptedTurn(reply) if isinstance(reply, str) else reply
        return chat.as_sampled(turn.text, turn.cut and bool(turn.text)), 0

    result, pieces = await play_scripted(
        start, factory, chat, config.sampling, max_context, next_turn
    )
    content: dict[str, Any] = content_of(pieces)
    ids: list[int] = []
    for piece in (each for each in pieces if each.branch == pieces[-1].branch):
        ids = [*piece.token_ids] if isinstance(piece, SegmentStart) else [*ids, *piece.token_ids]
    reward, reason = (
        (None, result.reason)
        if isinstance(result, AttemptFailed)
        else (result.reward, result.stop_reason)
    )
    turns = len(content["turn_rewards"])
    cut, grading = (
        sum(isinstance(e, Stepped) and bool(e.is_cut) for e in pieces),
        last_grading(pieces),
    )
    played = Played(script.row, reward, reason, turns, content["messages"], chat.text(ids), cut)
    return replace(
        played, reward_parts=grading.parts | grading.function_parts, grader_output=grading.output
    ), finished([pieces])
