"""The episode loop, on a real engine in this process."""

import asyncio
from functools import partial
from itertools import cycle

import pytest
import torch

from rollouts.agent.envs import GymAgentEnv
from rollouts.agent.episode import Episode
from rollouts.agent.orders import StartEpisode, WorkerContext
from rollouts.agent.reports import PieceAdded, Reporter
from rollouts.config.schema import Config, HarnessConfig, KvConfig, SamplingConfig
from rollouts.inference.client import EngineClient
from rollouts.inference.embedded.engine import EmbeddedEngine
from rollouts.inference.embedded.service import EmbeddedService
from rollouts.inference.kv.external import TieredPool
from rollouts.inference.multiplexer import EngineMultiplexer
from rollouts.models.chat import ChatFormat
from rollouts.scheduler.events import AttemptFailed, TrajectoryFinished
from rollouts.types.pieces import Prompted, Sampled
from rollouts.types.tasks import Step, Task
from tests import tiny

PROMPT_TOKENS = 21
PLAIN = HarnessConfig()


class Endless:
    def __init__(self, observation="ok"):
        self.observation, self.committed, self.sampled_at_step = observation, [], []

    async def reset(self, seed):
        return Step("go", 0.0)

    async def resume(self, past):
        self.past = past

    async def step(self, action):
        self.sampled_at_step.append(len(tokens(self.committed, Sampled)))
        return Step(self.observation, 0.5)

    async def close(self):
        pass


def tokens(reports, kind=object):
    pieces = [report.piece for report in reports if isinstance(report, PieceAdded)]
    return [token for piece in pieces if isinstance(piece, kind) for token in piece.token_ids]


async def serve(engine, model, client):
    board = EngineMultiplexer()
    service = EmbeddedService(lambda: engine, board.deliver)
    channel = client.connect(
        lambda messages: service.accept(board.note(0, messages)), partial(board.receive, 0)
    )
    await asyncio.gather(service.load(model, 0), service.serve(), channel)


def play(
    model, env, max_context=1000, moves=False, pieces=(), agent_env=None, harness=PLAIN, **sampling
):
    """With `moves`, the episode is sent to the other of two engines every few milliseconds."""

    async def keep_moving(episode):
        for engine in cycle((1, 0) if moves else ()):
            await asyncio.sleep(0.004)
            episode.move(engine)

    async def main():
        pool, reporter = TieredPool(10**8, 0, model), Reporter()
        config = Config(kv=KvConfig(restore="always"))
        env.engines = [EmbeddedEngine(model, config, torch.device("cpu")) for _ in "ab"]
        for engine in env.engines:
            engine.use_pool(pool)
        clients = {0: EngineClient(), 1: EngineClient()}
        env.channels = [
            asyncio.create_task(serve(engine, model, client))
            for client, engine in zip(clients.values(), env.engines, strict=True)
        ]
        await asyncio.sleep(0)
        limits = SamplingConfig(**{"max_turn_tokens": 4} | sampling)
        worker_context = WorkerContext(
            clients, ChatFormat(tiny.tokenizer()), reporter, limits, max_context
        )
        start = StartEpisode(
            trajectory=0,
            attempt=1,
            engine=0,
            rank=(),
            source=0,
            task=Task("a", "{}"),
            env_seed=0,
            sampling_seed=0,
            pieces=pieces,
            harness=harness,
        )
        episode = Episode(start, agent_env or GymAgentEnv(env), worker_context)
        work = (keep_moving(episode), episode.run())
        tasks = [asyncio.create_task(each) for each in work]
        tasks[-1].add_done_callback(lambda _: reporter.close())
        while batch := await reporter.collect():
            await asyncio.sleep(0.01)  # a commit takes time
            env.committed += batch
        await tasks[-1]

    asyncio.run(main())
    return env.committed


@pytest.mark.parametrize(
    ("limits", "reason", "turns", "sampled"),
    [
        ({"max_turns": 3}, "max_turns", 3, 12),
        ({"max_tokens": 6}, "max_tokens", 2, 6),
        ({"max_context": PROMPT_TOKENS + 3}, "max_context", 1, 3),
    ],
)
def test_at_a_limit_the_reward_so_far_stands(model, limits, reason, turns, sampled):
    reports = play(model, Endless(), **limits)
    assert reports[-1] == TrajectoryFinished(0, 1, 0.5 * turns, reason, turns)
    assert len(tokens(reports, Sampled)) == sampled


def test_an_observation_that_overflows_the_context_truncates_the_episode(model):
    reports = play(model, Endless("x" * 2000))
    assert reports[-1] == TrajectoryFinished(0, 1, 0.5, "max_context", 1)
    assert len(tokens(reports)) == PROMPT_TOKENS + 4


def test_a_prompt_that_fills_the_context_fails_for_good(model):
    reason = "its prompt has 21 tokens, and max_context is 21"
    assert play(model, Endless(), PROMPT_TOKENS)[-1] == AttemptFailed(0, 1, reason, False)


def test_moves_between_engines_at_any_moment_change_no_token(model):
    limits, env = {"max_turn_tokens": 30, "max_turns": 3}, Endless()
    assert tokens(play(model, env, moves=True, **limits)) == tokens(
        play(model, Endless(), **limits)
    )
    assert all(engine.counters.restored_bytes for engine in env.engines)


def test_an_episode_that_is_cut_at_any_token_goes_on_to_the_same_tokens_and_reward(model):
    def limited():
        env = Endless()
        env.step = lambda action: asyncio.sleep(0, Step("ok", 0.5, max_turn_tokens=2))
        return env

    limits = {"max_turn_tokens": 3, "max_tokens": 6}
    whole, pieces = play(model, limited(), **limits), []
    for piece in (each.piece for each in whole if isinstance(each, PieceAdded)):
        if isinstance(piece, Sampled):
            pieces += [Sampled((token,), (0.0,), 0) for token in piece.token_ids]
        else:
            pieces.append(piece)
    for cut in range(1, len(pieces)):
        env, kept = limited(), [token for piece in pieces[:cut] for token in piece.token_ids]
        rest = play(model, env, pieces=pieces[:cut], **limits)
        assert (kept + tokens(rest), rest[0].index, rest[-1]) == (tokens(whole), cut, whole[-1])
    assert (len(env.past.actions), env.past.observations) == (2, ["go", "ok", "ok"])


def test_a_turn_that_had_reached_its_end_token_is_not_sampled_further(model):
    pieces = [Prompted("go", (5, 6)), Sampled((7, tiny.END), (0.0, 0.0), 0)]
    assert not tokens(play(model, Endless(), pieces=pieces, max_turns=1))


def test_an_environment_can_shorten_the_next_turn_but_not_lengthen_it(model):
    env, limits = Endless(), iter([2, 9, None])
    env.step = lambda action: asyncio.sleep(0, Step("ok", 0.0, max_turn_tokens=next(limits)))
    assert len(tokens(play(model, env, max_turns=3), Sampled)) == 4 + 2 + 4


def test_a_turn_is_committed_before_the_environment_acts_on_it(model):
    env = Endless()
    play(model, env, max_turns=3)
    assert env.sampled_at_step == [4, 8, 12]
