"""Plays a stored episode's actions against a fresh environment."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from itertools import zip_longest
from math import isclose
from typing import Any

from rollouts.agent.env_factory import EnvFactory, RunFiles
from rollouts.agent.orders import StartEpisode
from rollouts.agent.protocol import AgentEnv
from rollouts.analysis.replay.lookup import find_row
from rollouts.analysis.scripted import play_scripted
from rollouts.base.errors import InputError, RunError
from rollouts.config.schema import Config
from rollouts.config.sources.files import AgentSource
from rollouts.driver.checks import check_code
from rollouts.inference.protocol import Request
from rollouts.models.chat import ChatFormat
from rollouts.sandbox.protocol import SandboxError
from rollouts.scheduler.events import AttemptFailed, TrajectoryFinished
from rollouts.store.reader import open_run
from rollouts.store.rows import turn_spans
from rollouts.store.run_dir import RunDir
from rollouts.store.stored_config import located, stored_config
from rollouts.tasks.rows import bundle_of
from rollouts.types.actions import Action
from rollouts.types.tasks import EnvError, FinalError, Task

CHANGEABLE = (
    "tasks.*.env",
    "tasks.*.isolate",
    "env.timeout_s",
    "tasks.*.reward.*",
    "tasks.*.agent.*",
)


def replay_episode(run_dir: RunDir, name: str, overrides: list[str]) -> int:
    """Returns the episode's number of turns, or raises `RunError` at the first difference."""
    with open_run(run_dir) as database:
        row = find_row(run_dir, database, name, "--episode")
        with database.view() as view:
            config = located(stored_config(view, overrides, CHANGEABLE), view, run_dir)
            by_group, max_context = view.rewards().by_group, view.status().max_context
    if not row["messages"]:
        raise InputError(f"--episode {name}: it has no observation yet. Name another.")
    asyncio.run(_play(config, run_dir, row, by_group, max_context or 2**20))
    return int(row["turns"])


async def _play(
    config: Config,
    run_dir: RunDir,
    row: dict[str, Any],
    by_group: tuple[int, ...],
    max_context: int,
) -> None:
    await check_code(config)
    number = [each.name for each in config.tasks].index(row["source"])
    source, task = config.tasks[number], Task(row["task_id"], row["task"])
    [harness] = [e for e in config.harnesses_of(source) if e.name == (row["harness"] or "")]
    # Only the chat template says how calls are written, and whether a turn starts in reasoning.
    from rollouts.models.loading import end_token_ids, load_tokenizer

    chat = ChatFormat(load_tokenizer(run_dir.checkpoint(0)), end_token_ids(run_dir.checkpoint(0)))
    factory, bundle = (
        EnvFactory(config, chat, "replay", RunFiles(folders=[str(run_dir.path)])),
        bundle_of(source, task, run_dir.bundles).data,
    )
    start = StartEpisode(
        source=number,
        task=task,
        harness=harness,
        bundle=bundle,
        has_group_reward=number in by_group,
        engine=0,
        rank=(),
        env_seed=row["env_seed"],
        sampling_seed=0,
        preface=config.preface(source),
    )
    async with AsyncExitStack() as stack:
        stack.push_async_callback(factory.close)
        if isinstance(source, AgentSource) or row["turn_order"]:
            turns = _StoredTurns(row)
            result, _ = await play_scripted(
                start, factory, chat, config.sampling, max_context, turns
            )
            _compare_ends(result, row)
        else:
            stack.push_async_callback((env := factory.harness_env(start)).close, True)
            await _compare(env, row, chat, config.sampling.stops)


class _StoredTurns:
    """Finds a turn by its context, since branches that run at once have no fixed order."""

    def __init__(self, row: dict[str, Any]) -> None:
        self._row, self._left = row, [*turn_spans(row | {"summary_starts": None})]

    def __call__(self, request: Request) -> tuple[list[int], int]:
        ids, asked = self._row["token_ids"], [*request.token_ids]
        for segment, span in self._left:
            if span.start - segment == len(asked) and ids[segment : span.start] == asked:
                self._left.remove((segment, span))
                return ids[span], self._row["versions"][span.stop - 1]
        raise FinalError(
            f"it now comes to a context of {len(asked):,} tokens that the run never had"
        )


def _compare_ends(result: TrajectoryFinished | AttemptFailed, row: dict[str, Any]) -> None:
    if isinstance(result, AttemptFailed):
        raise RunError(f"the episode differs: {result.reason}.")
    if result.turns != row["turns"]:
        raise RunError(f"it had {row['turns']} turns in the run, and has {result.turns} now.")
    if not isclose(result.reward, then := sum(row["turn_rewards"]), abs_tol=1e-9):
        raise RunError(f"it earned {then} in the run, and earns {result.reward} now.")


def _actions(row: dict[str, Any], chat: ChatFormat, stops: Sequence[str]) -> Iterator[Action]:
    end, is_limited = 0, str(row["stop_reason"]).startswith("max_")
    strings = chat.stop_strings(stops)
    turns = zip(row["messages"][1::2], turn_spans(row), strict=False)
    for number, (message, (segment, span)) in enumerate(turns, 1):
        ids = row["token_ids"][span]
        yield Action(
            message["content"],
            ids,
            prompt_tokens=span.start - segment,
            is_cut=ids[-1] not in chat.stop_ids and not strings.end_in(ids[:-1], ids[-1:]),
            version=row["versions"][span.stop - 1],
            is_thinking=chat.is_thinking(row["token_ids"], span.start),
            read_ids=row["token_ids"][end : span.start] if end > segment else (),
            is_last=is_limited and number == row["turns"],
        )
        end = span.stop


async def _compare(
    env: AgentEnv, row: dict[str, Any], chat: ChatFormat, stops: Sequence[str]
) -> None:
    actions = _actions(row, chat, stops)
    texts = [message["content"] for message in row["messages"]]
    for turn, stored in enumerate(texts[::2]):
        what = f"observation {turn} ({f'after turn {turn}' if turn else 'from reset'})"
        try:
            step = (await (env.step(next(actions)) if turn else env.open(row["env_seed"]))).step
            is_last = turn == row["turns"] and row["raw_reward"] is not None
            earned = step.reward + ((await env.grade()).reward if is_last else 0.0)
        except (EnvError, SandboxError) as error:
            raise RunError(f"{what} does not come: {error}") from error
        if step.observation != stored:
            pairs = enumerate(zip_longest(step.observation, stored))
            place = next(number for number, (now, then) in pairs if now != then)
            near = slice(max(0, place - 30), place + 50)
            raise RunError(
                f"{what} differs at character {place}.\n"
                f"  in the run: {stored[near]!r}\n  now:        {step.observation[near]!r}"
            )
        if turn and earned != (reward := row["turn_rewards"][turn - 1]):
            raise RunError(f"turn {turn} earned {reward} in the run, and earns {earned} now.")
        ended = turn == row["turns"] and row["stop_reason"] in ("terminated", "truncated")
        if (step.terminated or step.truncated) != ended:
            now, then = ("goes on", "ended") if ended else ("ends", "went on")
            raise RunError(f"the environment now {now} after turn {turn}; in the run it {then}.")
