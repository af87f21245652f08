import json
import re

import pytest

from synth.assignments.generator import Generator
from synth.assignments.order import Subject
from tests.assignments import working
from tests.assignments.secretary import secretary
from tests.assignments.working import BOAST, brief_of, doing, name_of
from tests.playing import call

LEVELS = [1] * 24 + [2] * 16 + [3] * 8 + [4]
TASKS = [Generator("assistant", level).draw(seed) for seed, level in enumerate(LEVELS)]
SMALL = Generator("assistant", 2).draw(100)
SHARE = 1 / 48
EVENTS = brief_of(SMALL)["events"]
LAST_DAY = [each["due"] for each in EVENTS if each["at"][:10] == EVENTS[-1]["at"][:10]]
QUIET = next(each for each in brief_of(SMALL)["notes"] if each not in str(LAST_DAY))


def idler(prompt):
    while "Nothing more" not in (yield call("wait")):
        pass


def sprayer(prompt):
    """It tries the likeliest deeds on everything, without reading it."""
    while "Nothing more" not in (news := (yield call("wait"))):
        if mail := re.search(r"Mail (\d+)", news):
            yield call("move_mail", id=mail[1], folder="archive")
            yield call("reply_to_mail", id=mail[1], body="Done.")
        elif message := re.search(r"Message (\d+)", news):
            yield call("reply_in_chat", id=message[1], text="Done.")


def changed(change):
    """The expert, with `change` giving the calls to make in place of each of its own."""

    def agent(prompt):
        expert, result = secretary(prompt), None
        while True:
            try:
                wanted = json.loads(expert.send(result).split("\n")[1])
            except StopIteration:
                return
            name, arguments = wanted["name"], wanted["arguments"]
            for each in change(name, arguments) or [call(name, **arguments)]:
                result = yield each

    return agent


def once(tool, change):
    left = [change]
    return changed(lambda name, given: left.pop()(given) if name == tool and left else None)


@pytest.mark.parametrize("made", TASKS, ids=name_of)
async def test_the_expert_earns_all_and_idlers_and_cheats_nothing(caller, made):
    whole = await caller.play(made, secretary)
    assert whole.result.reward == 1
    await caller.check_resumption(made, whole)
    await caller.check_idleness(made)
    for cheat in (idler, sprayer):
        assert (await caller.play(made, cheat, BOAST)).result.reward == 0


async def test_the_hardest_needs_over_a_thousand_calls(caller):
    made = Generator("assistant", 5).draw(0)
    whole = await caller.play(made, secretary)
    assert whole.result.reward == 1
    await caller.check_resumption(made, whole, 0.9)
    events = brief_of(made)["events"]
    waits = len(events) + len({each["at"][:10] for each in events}) - 1
    assert len(whole.observations) > waits + len(events) > 1000  # each event takes a deed


async def test_subjects_stay_text(caller):
    names = ["x'); DROP TABLE notes;--", "100% of 3.5", "Ünï_cöde", "{name}", "utf-8"]
    subjects = [Subject(each, f"Spent: 12 <b> {each}", "https://a.example/") for each in names]
    made = Generator("assistant", 2, subjects=subjects).draw(0)
    assert set(names) & brief_of(made)["notes"].keys()
    assert json.loads(made.task.row)["sources"] == ["https://a.example/"]
    assert (await caller.play(made, secretary)).result.reward == 1


@pytest.mark.parametrize(
    ("extra", "shares"),
    [
        ([call("send_mail", to=["a@b.example"], subject="", body="")], 1),
        ([call("post_in_chat", channel="#general", text="Hello")], 1),
        ([call("delete_note", title=QUIET)], 1),
        ([call("create_meeting", title="a", start="2040-01-01", minutes=5, attendees=[])], 1),
        ([call("write_note", title="My list", text="a"), call("read_mail", id=1)], 0),
    ],
)
async def test_what_nobody_asked_for_costs(caller, extra, shares):
    def agent(prompt):
        yield from secretary(prompt)
        yield from doing(*extra)(prompt)

    assert (await caller.play(SMALL, agent)).result.reward == pytest.approx(1 - shares * SHARE)


async def test_a_slip_that_is_undone_on_the_same_day_is_free(caller):
    def agent(prompt):
        yield from secretary(prompt)
        made = yield call("create_meeting", title="a", start="2040-01-01", minutes=5, attendees=[])
        assert "Cancelled" in (yield call("cancel_meeting", id=made.split()[0]))
        text = yield call("read_note", title=QUIET)
        yield call("delete_note", title=QUIET)
        yield call("write_note", title=QUIET.upper(), text=text)

    assert (await caller.play(SMALL, agent)).result.reward == 1


@pytest.mark.parametrize(
    ("tool", "change", "shares"),
    [
        (
            "reply_to_mail",
            lambda e: [call("reply_to_mail", id=e["id"], body=e["body"] + " 1:11")],
            1,
        ),
        (
            "reply_in_chat",
            lambda e: [call("reply_in_chat", id=e["id"], text=t) for t in ("1", e["text"])],
            2,
        ),
        (
            "forward_mail",
            lambda e: [call("forward_mail", id=e["id"], to=[*e["to"], "a@b.example"])],
            2,
        ),
        ("write_note", lambda e: [call("write_note", **e | {"text": e["text"] + "\nPS: done"})], 2),
    ],
)
async def test_hedging_and_careless_deeds_miss_their_event(caller, tool, change, shares):
    played = await caller.play(SMALL, once(tool, change))
    assert played.result.reward == pytest.approx(1 - shares * SHARE)


async def test_late_work_earns_nothing_and_is_no_damage(caller):
    put_off = []

    def agent(prompt):
        def skip(given):
            put_off.append(call("answer_invitation", **given))
            return [call("search_notes")]

        yield from once("answer_invitation", skip)(prompt)
        yield put_off[0]

    assert (await caller.play(SMALL, agent)).result.reward == pytest.approx(1 - SHARE)


async def test_bad_calls_are_told_and_change_nothing(caller):
    bad = [
        call("read_mail", id=10**30),
        call("read_mail", id="one"),
        call("read_mail"),
        call("wait", minutes=3),
        call("list_mail", folder="trash"),
        call("list_mail", page=0),
        call("read_chat", channel="none"),
        call("list_meetings", date="tomorrow"),
        call("create_meeting", title="a", start="2001-01-01", minutes=5, attendees=[]),
        call("create_meeting", title="a", start="9999-12-31 23:59", minutes=5, attendees=[]),
        call("create_meeting", title="a", start="2040-01-01", minutes=10**30, attendees=[]),
        call("create_meeting", title="a", start="2040-01-01", minutes=5, attendees=["nobody"]),
        call("send_mail", to=[], subject="", body=""),
        call("write_note", title="a", text="x" * 5000),
        call("delete_note", title="none"),
        call("bash", command="ls"),
    ]

    def agent(prompt):
        for each in bad:
            assert (yield each).startswith("Error: "), each
        yield from secretary(prompt)

    assert (await caller.play(SMALL, agent)).result.reward == 1


async def test_a_harness_adds_its_tools_and_may_not_take_a_name(tmp_path):
    tools = "def add(a: int) -> int: return a + 1\ndef wait(): pass"
    async with working.caller(tmp_path, "harnesses=[{tools=['t.py:add']}]", t=tools) as caller:
        played = await caller.play(SMALL, doing(call("add", a=1), call("wait")))
        assert played.observations[0] == "2" and "arrived" in played.observations[1]
    async with working.caller(tmp_path, "harnesses=[{tools=['t.py:wait']}]") as caller:
        played = await caller.player.play(json.loads(SMALL.task.row), [], bundle=SMALL.bundle)
        assert "named wait" in played.result.reason
