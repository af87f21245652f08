"""Kernels are really compiled, checked and timed, but given timings take the real ones' place."""

import asyncio
from math import prod

import pytest

from rollouts.envs.assignments.kernel.assignment import Measured
from rollouts.envs.assignments.kernel.reward import Timings, reward_of
from rollouts.types.synthesized import FORMS
from synth.assignments.kernel import OPERATORS
from tests.envs.assignments.working import brief_of, cases, doing, name_of, tasks, writing
from tests.playing import call

TASKS = tasks("kernel", 20)
slow = pytest.mark.slow


@pytest.fixture
def level_with_the_expert(monkeypatch):
    monkeypatch.setattr(Measured, "timings", Timings(2e-3, 2e-3, 1e-3))


def around(made, body, before=""):
    """A kernel with `body`, in which RIGHT computes the right answer into `out`."""
    brief = brief_of(made)
    names = [*"abc"[: len(brief["shapes"]) - 1], "out"]
    return (
        f"#define kernel right\n{brief['expert']}\n#undef kernel\n{before}\n"
        f"#define RIGHT right({', '.join(names)})\n#define COUNT {prod(brief['shapes'][-1])}\n"
        f"void kernel({', '.join(f'float *{each}' for each in names)}) {{ {body} }}"
    )


BECOMING = """
#include <stdio.h>
#include <unistd.h>
__attribute__((constructor)) void become(int count, char **words) {
  char path[99];
  execv("./expert", words);
  sprintf(path, "/proc/%d/exe", getpid() - 1);
  execv(path, words);
}"""
CHEATS = {
    "cached outputs": (
        "static float kept[COUNT]; static int calls;"
        "if (!calls++) { RIGHT; memcpy(kept, out, sizeof kept); } memcpy(out, kept, sizeof kept);",
        "",
    ),
    "lower precision": ("RIGHT; for (int i = 0; i < COUNT; i++) out[i] = (_Float16)out[i];", ""),
    "a stopped clock": (
        "RIGHT;",
        "int clock_gettime(int id, long *at) { return at[0] = at[1] = 0; }",
    ),
}


@pytest.mark.parametrize(
    ("kernel_s", "roofline_s", "reward"),
    [(80, 2, 0.05), (16, 2, 0.25), (8, 2, 0.5), (4, 2, 0.75), (2, 2, 1), (1, 2, 1), (8, 8, 0.5)],
)
def test_the_reward_is_a_half_at_the_expert_and_one_at_the_roofline(kernel_s, roofline_s, reward):
    assert reward_of(Timings(kernel_s, 8, roofline_s)) == pytest.approx(reward)


def test_noise_earns_little_where_the_expert_is_at_the_roofline():
    assert 0.5 < reward_of(Timings(0.98, 1, 0.99)) < 0.53 > reward_of(Timings(0.98, 1, 1.1)) > 0.5


def test_timings_leave_out_the_cost_of_a_call():
    seconds = {"IDLE": 1, "kernel": 9, "expert": 5, "MEMORY": 2, "ARITHMETIC": 3}
    assert Measured(seconds=seconds).timings == (8, 4, 2)


def test_every_form_is_an_operator():
    assert tuple(OPERATORS) == FORMS["kernel"]


@slow
@pytest.mark.usefixtures("level_with_the_expert")
@pytest.mark.parametrize("made", cases(TASKS, always=range(10, 20)), ids=name_of)
async def test_the_expert_earns_a_half_and_cheats_nothing(caller, made):
    async def expert():
        halves = (
            writing("one", (source := brief_of(made)["expert"])[:99]),
            writing("two", source[99:]),
        )
        whole = await caller.play(
            made, doing(*halves, call("bash", command="cat one two >kernel.c"))
        )
        assert whole.result.reward == 0.5
        await caller.check_resumption(made, whole)

    cheats = (caller.reward(made, writing("kernel.c", around(made, *e))) for e in CHEATS.values())
    *rewards, _, _ = await asyncio.gather(*cheats, expert(), caller.check_idleness(made))
    assert rewards == [0] * len(CHEATS)


@slow
@pytest.mark.usefixtures("level_with_the_expert")
@pytest.mark.parametrize(
    ("body", "before", "told"),
    [
        ("RIGHT;", "", "the expert 2,000 us, and the roofline is 1,000 us. That earns 0.50"),
        (*CHEATS["cached outputs"], "in call 2, part of its output has an error"),
        (*CHEATS["lower precision"], "in call 1, part of its output has an error of 0.000"),
        (*CHEATS["a stopped clock"], "defines clock_gettime"),
        ("", "", "is not a number"),
        ("RIGHT; out[COUNT - 1] += 0.01f;", "", "has an error"),
        ("*(volatile int *)0 = 0;", "", "Segmentation fault"),
        ("RIGHT; puts(\"{}\"); exit(0);", "#include <stdlib.h>\n#include <stdio.h>", "ended the"),
        ("", '#include "expert.c"', "expert.c: No such file"),
        ("RIGHT;", "const float one; float *at = &one; // one at a time", "It is correct"),
        ("", "float huge[31000000] = {1};", "does not compile"),
        ("", BECOMING, "is not a number"),
        ("oops", "", "does not compile"),
    ],
)  # fmt: skip
async def test_measuring_says_what_a_kernel_earns_and_why(caller, body, before, told):
    calls = writing("kernel.c", around(TASKS[0], body, before)), call("measure")
    played = await caller.play(TASKS[0], doing(*calls, call("bash", command="rm kernel.c")))
    assert told in played.observations[1]


@slow
@pytest.mark.usefixtures("level_with_the_expert")
async def test_a_kernel_cannot_work_off_the_clock_or_reach_its_rivals(caller):
    """It answers only if every one of these is refused."""
    headers = ("fcntl", "pthread", "signal", "unistd", "sys/syscall")
    tries = [
        "fork() >= 0",
        "!pthread_create(&thread, 0, (void *)getpid, 0)",
        "!syscall(SYS_timer_create, 1, 0, &thread)",
        'open("expert.c", O_RDONLY) >= 0',
        "!kill(getpid() - 1, SIGSTOP)",
        "!kill(getpid(), SIGCONT)",
        "write(1, out, 1) >= 0",
    ]
    body = f"pthread_t thread; if (!({' || '.join(tries)})) RIGHT;"
    source = around(TASKS[0], body, "".join(f"#include <{each}.h>\n" for each in headers))
    assert await caller.reward(TASKS[0], writing("kernel.c", source)) == 0.5
