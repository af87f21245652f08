import pytest

from rollouts.envs.synthesized.browsing import MORE, TOOLS, BrowsingEnv, is_right
from rollouts.envs.synthesized.library import Library, LibraryEntry
from rollouts.types.synthesized import SynthesizedRow
from rollouts.types.tasks import EnvHistory

LONG = " ".join(f"Step {number} leads to the pump [#0]." for number in range(100))
LIBRARY = Library(
    [
        LibraryEntry("Pump", "Moves water.", "Moves water. See e.g. the valve [#1]. It hums."),
        LibraryEntry("os.valve", "Stops water.", f"Stops a pump, a pump and a pump.\n{LONG}"),
    ]
)
ROW = SynthesizedRow(type="search", prompt="Which?", answer="os.valve", max_turns=20)


@pytest.mark.parametrize(
    ("actions", "observation"),
    [
        (["search pump"], "Pump [#0] Moves water.\nos.valve [#1] Stops water."),
        (['Let me look.\n`Search: title:"hums NOT (*'], "Pump [#0] Moves water."),
        (["search"], "Nothing found."),
        (["open [#0]"], "Pump [#0]\nMoves water. See e.g. the valve [#1]. It hums."),
        (["open pump", 'find "VALVE"'], "See e.g. the valve [#1]. It hums."),
        (["open 0", "more"], "There is no more."),
        (["open 2"], "There is no such entry."),
        (["find water"], "The open entry does not say that."),
        (["I give up"], TOOLS),
    ],
)
async def test_each_tool_answers_in_text(actions, observation):
    env = BrowsingEnv(ROW, LIBRARY)
    await env.resume(EnvHistory(0, actions[:-1], [], None))
    step = await env.step(actions[-1])
    assert (step.observation, step.reward, step.terminated) == (observation, 0, False)


async def test_a_long_entry_comes_in_screens_that_lose_nothing_and_turns_run_out():
    env = BrowsingEnv(ROW, LIBRARY)
    steps = [await env.step(action) for action in ["open 1", *["more"] * 19]]
    screens = [each.observation for each in steps if each.observation != "There is no more."]
    assert max(map(len, screens)) < 1100 and not any(each.startswith("[#") for each in screens)
    assert " ".join(screens).replace(MORE, "").split()[2:] == LIBRARY.entries[1].text.split()
    assert [each.truncated for each in steps] == [False] * 19 + [True]


@pytest.mark.parametrize(
    ("form", "answer", "right", "wrong"),
    [
        (
            "trail",
            "os.valve",
            ["`OS.valve()`", "“os.valve”.", "os.valve [#1]"],
            ["", "valve", "os.valve, Pump", "os.valve or Pump", "not os.valve"],
        ),
        ("order x", "a, b, c", ["a,b, “C”."], ["a, c, b", "a, b", "a, b, c, a", "a b c"]),
        ("total x", "1200", ["1,200", "1200.0 kg"], ["120", "1200 1201", "1200 or 5", "nan"]),
    ],
)
def test_an_answer_may_be_spelled_freely_but_never_hedged(form, answer, right, wrong):
    row = SynthesizedRow(type="compare", prompt="", answer=answer, form=form)
    assert [each for each in right + wrong if is_right(each, row)] == right


async def test_the_first_answer_is_the_only_one():
    step = await BrowsingEnv(ROW, LIBRARY).step("answer Pump\nanswer os.valve")
    assert (step.reward, step.terminated) == (0, True)
