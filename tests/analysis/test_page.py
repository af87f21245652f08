"""`rollover report`, and its page in a real browser."""

import io
import json
from collections import Counter

import pyarrow.parquet as pq
import pytest
from PIL import Image

import launch
from rollouts.analysis.report import counts as census
from rollouts.analysis.report import transcripts
from rollouts.analysis.report.lanes import MAX_SPANS, lane_of
from rollouts.driver.coordinator import Coordinator
from rollouts.scheduler import commands, events
from rollouts.store.run_dir import RunDir
from rollouts.store.writer import write_run
from rollouts.types.pieces import Prompted, Sampled, Stepped
from rollouts.types.tasks import Task
from tests import tiny
from tests.analysis.browser import chromium, opened
from tests.simulator.workloads import long_tailed
from tests.store.feeding import CONFIG, METRICS, Feeder, new_store

TRANSCRIPTS = 'select[aria-label="Trajectory"]'
HOSTILE = "</script><img src=x onerror=alert(1)><script>alert(2)</script><!-- ${data} $$ \u202e"
SHOWN = HOSTILE.replace("\u202e", r"\u202e")
COLOURS = {"sampling": (0, 114, 178), "tool call": (230, 159, 0), "queued": (86, 180, 233)}
COLOURS["carried"] = (204, 121, 167)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def rollover(monkeypatch, capsys):
    monkeypatch.setattr(launch, "_stop_on_signals", lambda: None)

    def rollover(*words, code=0):
        assert launch.main(list(map(str, words))) == code
        return capsys.readouterr()[bool(code)]

    return rollover


@pytest.fixture
def report(rollover, browser, tmp_path):
    def report(run_dir, *words, **options):
        rollover("report", run_dir, "--out", tmp_path / "report.html", *words)
        return opened(browser, tmp_path / "report.html", **options)

    return report


class Timed(Feeder):
    """Its tasks have hostile names, and an update takes 10 s."""

    def __init__(self, store, clock):
        self.clock = clock
        super().__init__(store)

    def obey(self, decided):
        for command in decided:
            if isinstance(command, commands.DrawTask):
                self.obey(self.coordinator.tasks_drawn([(command, Task(HOSTILE, "{}"))]))
            elif isinstance(command, commands.StartUpdate):
                self.clock.now += 10
                self.obey(self.coordinator.update_finished(command, METRICS, 10.0, 1)[1])
            else:
                super().obey([command])


@pytest.fixture
def run_dir(tmp_path, clock):
    """t0 is queued, samples, is carried, samples and calls a tool, for 10 s each."""
    folder, words = tmp_path / "<b>run", tiny.tokenizer()

    def ids(text):
        return tuple(words.encode(text, add_special_tokens=False))

    def sampled(text, version, **timing):
        return Sampled(ids(text), (-0.25,) * len(ids(text)), version, **timing)

    with new_store(folder) as store:
        words.save_pretrained(folder / "checkpoints/v0")
        feeder = Timed(store, clock)
        feeder.add(0, Prompted("", ids(f"Page: {HOSTILE}\n")))
        clock.now = 20
        feeder.add(0, sampled("é<b>", 0, sampling_s=10.0))
        feeder.finish(2, 1.0)
        feeder.finish(3, 0.0)
        clock.now = 40
        feeder.add(0, sampled(HOSTILE, 1, sampling_s=30.0, ends_turn=True))
        feeder.tell(events.TokensSampled(0, 1, 1, 9))
        clock.now = 50
        feeder.add(0, Stepped("", "", 1.0, ()))
        feeder.tell(events.TrajectoryFinished(0, 1, 1.0, "terminated"))
        feeder.finish(1, 0.5)
        feeder.finish(6, 0.0)
        feeder.finish(7, 0.0)  # a batch with no signal, which the trainer never sees
        feeder.sample(4)
        feeder.tell(events.AttemptFailed(4, 1, HOSTILE, retryable=False))
        feeder.coordinator.record_status("", {"host": 0.5})
    return folder


def cells(page, card):
    rows = page.locator(f"#{card} tr").all()[1:]
    return [row.locator("td").all_text_contents() for row in rows]


def tips(page, card):
    return page.locator(f"#{card} svg title").all_text_contents()


@pytest.mark.slow
def test_a_run_s_text_stays_text_and_each_token_has_its_version(report, run_dir):
    with report(run_dir) as page:
        assert page.locator("h1").text_content() == "<b>run real"
        assert SHOWN in page.locator("#summary dd").all_text_contents()
        assert page.locator("#tokens").text_content() == f"Page: {SHOWN}\né<b>{SHOWN}"
        runs = page.locator("#tokens .drawn").all()
        assert [(e.get_attribute("data-version"), e.text_content()) for e in runs] == [
            ("0", "é<b>"),
            ("1", SHOWN),
        ]
        runs[0].locator("span").nth(2).hover()
        said = page.locator("#token").text_content()
        assert said == "version 0, age 1 at the trainer, log-probability -0.25"
        page.select_option(TRANSCRIPTS, "t4")
        assert page.locator("#fate").text_content() == f"failed; ended: {SHOWN}"
        assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)
        assert page.locator("b").all_text_contents() == ["t2", "t3"]  # the siblings' own labels


@pytest.mark.slow
def test_the_timeline_draws_what_a_trajectory_did_and_opens_its_transcript(report, run_dir):
    with report(run_dir) as page:
        canvas = page.locator("canvas")
        picture = Image.open(io.BytesIO(canvas.screenshot())).convert("RGB")

        def place(moment_s, lane=0):
            return {"x": round(picture.width * moment_s / 60), "y": 24 + 14 * lane}

        kinds = ["queued", "sampling", "carried", "sampling", "tool call"]
        for moment_s, kind in zip(range(5, 50, 10), kinds, strict=True):
            assert picture.getpixel(tuple(place(moment_s).values())) == COLOURS[kind]
            canvas.hover(position=place(moment_s))
            said = page.locator("#pointed").text_content()
            assert (
                said == f"t0 of g0, on {SHOWN} of source: trained from version 1; {kind} for 0:10"
            )
        canvas.click(position=place(5, lane=2))
        assert page.locator(TRANSCRIPTS).input_value() == "t2"

        canvas.drag_to(canvas, source_position=place(22), target_position=place(28))
        zoomed = Image.open(io.BytesIO(canvas.screenshot())).convert("RGB")
        assert {zoomed.getpixel((x, 24)) for x in range(5, zoomed.width - 5)} == {
            COLOURS["carried"]
        }


@pytest.mark.slow
def test_the_time_that_a_resume_took_is_not_drawn_as_work(report, run_dir, clock):
    with write_run(RunDir(run_dir)) as store:
        again = Coordinator(CONFIG, store)
        again.resume(CONFIG)
        clock.now += 60
        again.start([events.EngineJoined(1)])
        again.record_status("", {})
    with report(run_dir) as page:
        canvas = page.locator("canvas")
        canvas.hover(position={"x": 0.75 * canvas.bounding_box()["width"], "y": 24 + 14 * 5})
        assert page.locator("#pointed").text_content().endswith("pending; resuming for 1:00")


@pytest.mark.slow
def test_the_figures_count_what_was_trained_and_fit_a_narrow_window(report, run_dir):
    with report(run_dir, width=400) as page:
        assert tips(page, "reward") == ["batch at 1: 0.5", "batch at 2: 0.75"]
        late = len(HOSTILE.encode())
        assert tips(page, "length")[2:] == ["longest at 1: 1", f"longest at 2: {5 + late}"]
        assert f"{100 * 5 / (8 + late):.1f}%" in tips(page, "age")[1]
        assert cells(page, "ledger")[0] == ["trained", "4", "28.6%"]
        assert cells(page, "sources") == [["source", "14 (100%)", "4 (100%)"]]
        assert tips(page, "kv") == ["host at 1:00: 50%"]
        assert "All 14 trajectories" in page.locator("#timeline").text_content()
        assert page.locator("html").evaluate("e => e.scrollWidth") == 400


@pytest.mark.slow
def test_a_run_with_nothing_in_it_and_one_from_an_earlier_release_have_pages(report, stored):
    with new_store(stored.folder / "empty"), report(stored.folder / "empty") as page:
        assert "No update has been made" in page.locator("#reward").text_content()
    with report(stored.run_dir) as page:
        assert "stored without a timeline" in page.locator("#timeline").text_content()
        assert page.locator("#tokens .drawn").count() and tips(page, "age")


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["rollover", "prime-rl"])
def test_a_simulated_run_s_page_says_so_and_says_what_it_sampled(
    rollover, report, tmp_path, monkeypatch, policy
):
    monkeypatch.setattr(census, "LANES", 100)
    words = ["simulate", "--workload", long_tailed(tmp_path / "w.jsonl"), "--policy", policy]
    for setting in ("updates=20", "schedule.groups_per_update=4", "schedule.release_age=2"):
        words += ["--set", setting]
    result = json.loads(rollover(*words, "--json", "--run-dir", tmp_path / "sim"))
    assert result == json.loads(rollover(*words, "--json"))
    ledger, rows = result["ledger"], pq.read_table(tmp_path / "sim/simulation.parquet").to_pylist()
    assert Counter(row["outcome"] for row in rows) + Counter(admitted=len(rows)) == Counter(ledger)
    with report(tmp_path / "sim") as page:
        assert page.locator("#kind").text_content() == "simulated"
        assert f"A sample of 100 of {len(rows):,}" in page.locator("#timeline").text_content()
        timely = result["goodput"] / result["trained_tokens_per_s"]
        assert page.locator("#age .note").text_content().startswith(f"{round(100 * timely, 1):g}%")
        assert cells(page, "ledger")[4][:2] == ["dropped", f"{ledger['dropped']:,}"]
        assert tips(page, "time") and tips(page, "kv") and tips(page, "bias")
        page.click("#whole")
        assert page.locator("#pointed").text_content().startswith("100 lanes")


@pytest.mark.slow
def test_a_named_trajectory_is_shown_whole(report, run_dir, monkeypatch):
    monkeypatch.setattr(transcripts, "MAX_TOKENS", 20)
    with report(run_dir) as page:
        page.select_option(TRANSCRIPTS, "t0")
        assert "--show t0 has all" in page.locator(".remark").text_content()
    monkeypatch.setattr(census, "TRANSCRIPTS", 0)
    with report(run_dir, "--show", "t0") as page:
        assert (page.locator(f"{TRANSCRIPTS} option").count(), page.locator(".remark").count()) == (
            1,
            0,
        )


def test_bad_input_is_named_and_writes_nothing(rollover, run_dir, tmp_path):
    out, sim = tmp_path / "a.html", tmp_path / "sim"
    assert "holds no run" in rollover("report", tmp_path, "--out", out, code=2)
    assert "ends in .html" in rollover("report", run_dir, "--out", tmp_path / "a.pdf", code=2)
    assert "cannot be written" in rollover("report", run_dir, "--out", "/dev/null/a.html", code=2)
    for name in ("t99", "x", "t-1", "t\u0663"):
        assert "no such trajectory" in rollover(
            "report", run_dir, "--out", out, "--show", name, code=2
        )
    words = ["simulate", "--workload", long_tailed(tmp_path / "w.jsonl"), "--set", "updates=1"]
    assert "is not empty" in rollover(*words, "--run-dir", run_dir, code=2)
    rollover(*words, "--run-dir", sim)
    assert "only `rollover report`" in rollover("status", sim, code=2)
    for name in ("simulation.parquet", "simulation.json"):
        (sim / name).write_text("{}")
        assert f"{name}: is damaged" in rollover("report", sim, "--out", out, code=2)
    assert not out.exists()


def test_a_transcript_keeps_split_characters_and_marks_a_rewritten_context(tmp_path):
    (words := tiny.tokenizer()).save_pretrained(tmp_path)
    row = dict.fromkeys(transcripts.COLUMNS) | {"task_id": "a", "segment_starts": [0, 6]}
    row["token_ids"] = words.encode("a日\t\x1bbc", add_special_tokens=False)
    row["versions"], row["logprobs"] = [None, *[2] * 5, None, None], [0.0] * 8
    decode = transcripts.decoder(tmp_path / "tokenizer.json")
    read, drawn, remark, again = transcripts.transcript_of(row, decode, None).parts
    assert (read.text, drawn.texts, again.text) == ("a", ["", "", "日", "\t", r"\x1b"], "bc")
    assert "rewritten" in remark.text


def test_a_lane_of_very_many_spans_keeps_its_ends_and_what_it_mostly_did():
    timeline = [
        {"doing": doing, "start_s": turn + start_s, "end_s": turn + end_s}
        for turn in range(1000)
        for doing, start_s, end_s in [("sampling", 0, 0.1), ("tool_call", 0.1, 1)]
    ]
    names = dict.fromkeys(["group_id", "task_id", "source", "outcome"], "")
    lane = lane_of(names | {"trajectory_id": "t0", "timeline": timeline}, 5000, {})
    assert (lane.doing, lane.is_coarse) == ([3] * MAX_SPANS, True)
    assert lane.edges_s == list(range(0, 1001, 5))
