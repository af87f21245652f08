"""Plays a stored episode's actions against a fresh environment."""

import asyncio
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from rollouts.agent.env_factory import EnvFactory, RunFiles
from rollouts.agent.protocol import AgentEnv, EpisodeSpec
from rollouts.analysis.replay.lookup import find_row
from rollouts.base.errors import InputError, RunError
from rollouts.config.schema import Config
from rollouts.driver.checks import check_code
from rollouts.models.chat import ChatFormat
from rollouts.sandbox.protocol import SandboxError
from rollouts.store.reader import open_run
from rollouts.store.rows import turn_spans
from rollouts.store.run_dir import RunDir
from rollouts.store.stored_config import located, stored_config
from rollouts.tasks.rows import bundle_of
from rollouts.types.actions import Action
from rollouts.types.tasks import EnvError, Task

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
            by_group = view.rewards().by_group
    if not row["messages"]:
        raise InputError(f"--episode {name}: it has no observation yet. Name another.")
    asyncio.run(_play(config, run_dir, row, by_group))
    return int(row["turns"])


async def _play(
    config: Config, run_dir: RunDir, row: dict[str, Any], by_group: tuple[int, ...]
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
    env = factory.env(
        EpisodeSpec(
            source=number,
            task=task,
            harness=harness,
            bundle=bundle,
            has_group_reward=number in by_group,
        )
    )
    try:
        await _compare(env, row, chat)
    finally:
        await env.close(is_over=True)
        await factory.close()


def _actions(row: dict[str, Any], chat: ChatFormat) -> Iterator[Action]:
    end, is_limited = 0, str(row["stop_reason"]).startswith("max_")
    turns = zip(row["messages"][1::2], turn_spans(row), strict=False)
    for number, (message, (segment, span)) in enumerate(turns, 1):
        ids = row["token_ids"][span]
        yield Action(
            message["content"],
            ids,
            prompt_tokens=span.start - segment,
            is_cut=ids[-1] not in chat.stop_ids,
            version=row["versions"][span.stop - 1],
            is_thinking=chat.is_thinking(row["token_ids"], span.start),
            read_ids=row["token_ids"][end : span.start] if end > segment else (),
            is_last=is_limited and number == row["turns"],
        )
        end = span.stop


async def _compare(env: AgentEnv, row: dict[str, Any], chat: ChatFormat) -> None:
    actions = _actions(row, chat)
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
