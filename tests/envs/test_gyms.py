"""Against the real reasoning-gym and GEM, which `make test-slow` installs."""

import asyncio
import json
import re

import pytest

from rollouts.base.errors import InputError
from rollouts.driver.checks import check_code
from rollouts.tasks.rows import seeded_task
from tests.playing import player

pytestmark = pytest.mark.slow


def row(p, index):
    return json.loads(seeded_task(p.config, 0, index).row)


async def test_reasoning_gym_s_own_answers_earn_its_full_score(tmp_path):
    import reasoning_gym

    async with player(tmp_path, "tasks=[{reasoning_gym='chain_sum', options.max_terms=3}]") as p:
        for task in (row(p, index) for index in range(5)):
            entry = reasoning_gym.create_dataset("chain_sum", max_terms=3, seed=task["seed"])[0]
            right = await p.play(task, [f"So <answer>{entry['answer']}</answer>"])
            assert entry["question"] in right.contexts[0]
            assert (right.result.reward, (await p.play(task, ["x"])).result.reward) == (1, 0)


async def test_an_answer_that_the_scorer_cannot_read_is_wrong(tmp_path):
    async with player(tmp_path, "tasks=[{reasoning_gym='prime_factorization'}]") as p:
        assert (await p.play(row(p, 0), ["<answer>2 x 3</answer>"])).result.reward == 0


async def test_gem_s_games_follow_their_seeds_though_they_share_a_process(tmp_path):
    guesses = [f"\\boxed{{{number}}}" for number in range(1, 11)]
    game = "tasks=[{gem='game:GuessTheNumber-v0-easy', options.max_turns=10}]"
    async with player(tmp_path, game) as p:
        played = await asyncio.gather(*(p.play(row(p, n % 6), guesses) for n in range(12)))
        longest = max(range(6), key=lambda n: len(played[n].observations))
        rest = await p.play(row(p, longest), guesses[1:], played[longest].added[:3])
    assert [each.contexts for each in played[:6]] == [each.contexts for each in played[6:]]
    assert len({re.search(r"correct number (\d+)", e.observations[-1])[1] for e in played}) > 1
    assert rest.result == played[longest].result
    assert "Enter your next guess." in rest.contexts[0]


@pytest.mark.parametrize("kind", ["reasoning_gym", "gem"])
async def test_a_name_that_the_package_lacks_is_refused_at_the_start(tmp_path, kind):
    async with player(tmp_path, f"tasks=[{{{kind}='nonesuch'}}]") as p:
        with pytest.raises(InputError, match="nonesuch"):
            await check_code(p.config)
