import asyncio

import pytest
from msgspec.structs import replace

from rollouts.envs.synthesized.navigation import Menu, NavigationEnv
from rollouts.types.synthesized import SynthesizedRow
from synth.tasks.solver import solve

BUNDLE = [
    Menu("top", "", {"a": 1, "b": 2}),
    Menu("a", "", {"x": 3, "y": 4}),
    Menu("b", "", {"x": 5}),
    *(Menu(title, "text", {}) for title in ("a.x", "a.y", "b.x")),
]
ROW = SynthesizedRow(
    type="navigate", prompt="?", answer="a.x", form="route", clues=("a", "x"), max_turns=4
)


@pytest.mark.parametrize(
    ("actions", "reward", "terminated"),
    [
        (["open a", " Open x\n"], 1.0, True),
        (["open a", "open y"], 0.5, True),
        (["open b", "open x"], 0.0, True),
        (["a", "open a", "open a", "open x"], 1.0, True),
        (["open a", "", "open x y", "open x\nopen y"], 0.5, False),
    ],
)
def test_only_links_on_the_route_earn_their_share(actions, reward, terminated):
    env = NavigationEnv(ROW, BUNDLE)
    steps = [asyncio.run(env.step(action)) for action in actions]
    assert sum(step.reward for step in steps) == reward
    assert not any(step.terminated or step.truncated for step in steps[:-1])
    assert (steps[-1].terminated, steps[-1].truncated) == (terminated, not terminated)


@pytest.mark.parametrize("wrong", [{"clues": ("a", "z")}, {"clues": ("a",)}, {"answer": "a.y"}])
def test_the_solver_fails_a_task_whose_route_does_not_reach_its_answer(wrong):
    assert asyncio.run(solve(ROW, NavigationEnv(ROW, BUNDLE)))
    row = replace(ROW, **wrong)
    assert asyncio.run(solve(row, NavigationEnv(row, BUNDLE))) is None
