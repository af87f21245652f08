"""Plays real episodes, scenes and sandboxes against a stand-in engine that follows a script."""

import asyncio
import json
from contextlib import asynccontextmanager
from itertools import pairwise
from textwrap import dedent
from typing import NamedTuple

from rollouts.agent.env_factory import EnvFactory
from rollouts.agent.episode import Episode
from rollouts.agent.orders import StartEpisode, WorkerContext
from rollouts.agent.reports import PieceAdded, Reporter
from rollouts.config.file import load_config
from rollouts.inference.protocol import Reply
from rollouts.models.chat import ChatFormat
from rollouts.store.rows import content_of
from rollouts.types.pieces import Stepped
from rollouts.types.tasks import Task
from tests import tiny


def segments(pieces):
    """The text of each, as a stored row has them."""
    row = content_of(pieces)
    bounds = pairwise([*row["segment_starts"], None])
    return [tiny.tokenizer().decode(row["token_ids"][start:end]) for start, end in bounds]


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ByContext(NamedTuple):
    """For branches, whose turns come in any order."""

    reply: object


class Script:
    def __init__(self, chat, replies, wait_s):
        self.chat, self.wait_s, self.requests = chat, wait_s, []
        self.replies = replies if isinstance(replies, ByContext) else iter(replies)
        self.running = self.most_at_once = 0

    async def generate(self, request):
        self.requests.append(request)
        self.running += 1
        self.most_at_once = max(self.most_at_once, self.running)
        await asyncio.sleep(self.wait_s)
        self.running -= 1
        is_function = isinstance(self.replies, ByContext)
        text = (
            self.replies.reply(self.chat.text(request.token_ids))
            if is_function
            else next(self.replies)
        )
        ids = tuple(self.chat.encode_turn(text)[: request.max_tokens])
        yield Reply(
            stream=request.stream,
            token_ids=ids,
            logprobs=(0.0,) * len(ids),
            version=3,
            kv_version=3,
            finished=True,
        )

    def tell(self, message):
        pass


class Listener(Reporter):
    def __init__(self):
        super().__init__()
        self.reports = []

    def send(self, report):
        self.reports.append(report)
        return super().send(report)


class Played(NamedTuple):
    result: object
    added: list
    requests: list
    most_at_once: int

    @property
    def pieces(self):
        return [each.piece for each in self.added]

    @property
    def observations(self):
        return [each.observation for each in self.pieces if isinstance(each, Stepped)]

    @property
    def contexts(self):
        return [tiny.tokenizer().decode(list(each.token_ids)) for each in self.requests]


class Player:
    def __init__(self, config, chat):
        self.config, self.chat, self.factory = config, chat, EnvFactory(config, chat, "run")

    async def play(self, row, replies, stored=(), max_context=10**6, wait_s=0, bundle=b""):
        """`stored` has the `PieceAdded` reports that a lost worker had committed.

        `replies` may be a function, of a list that keeps up with the episode's reports.
        """
        chain = []
        for snapshot in (each.workspace for each in stored if each.workspace):
            chain = [*([] if snapshot.is_whole else chain), snapshot.data]
        snapshots = [each.env_snapshot for each in stored if each.env_snapshot]
        start = StartEpisode(
            **{"trajectory": 0, "attempt": 1, "engine": 0, "rank": (), "source": 0},
            **{"env_seed": 5, "sampling_seed": 0, "task": Task("a", json.dumps(row))},
            harness=self.config.harness_for(0, 0),
            pieces=[each.piece for each in stored],
            bundle=bundle,
            env_snapshot=snapshots[-1] if snapshots else None,
            workspace=chain,
        )
        reporter = Listener()
        reports = reporter.reports
        engine = Script(self.chat, replies(reports) if callable(replies) else replies, wait_s)
        worker_context = WorkerContext(
            {0: engine}, self.chat, reporter, self.config.sampling, max_context
        )
        episode = asyncio.create_task(Episode(start, self.factory.env(start), worker_context).run())
        episode.add_done_callback(lambda _: reporter.close())
        while await reporter.collect():
            pass
        await episode
        added = [each for each in reports if isinstance(each, PieceAdded)]
        return Played(reports[-1], added, engine.requests, engine.most_at_once)


@asynccontextmanager
async def player(folder, *settings, template=tiny.CHATML, **files):
    """Each of `files` is a Python file beside the config."""
    for name, text in files.items():
        (folder / f"{name}.py").write_text(dedent(text))
    (folder / "run.toml").write_text('[[tasks]]\nfile = "tasks.jsonl"')
    config = load_config(folder / "run.toml", settings)
    async with playing(config, template) as made:
        yield made


@asynccontextmanager
async def playing(config, template=tiny.CHATML):
    made = Player(config, ChatFormat(tiny.tokenizer(template)))
    try:
        yield made
    finally:
        await made.factory.close()
