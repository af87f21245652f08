"""One trajectory's timeline: its turns, and the scheduler's events and commands with reasons."""

from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec

from rollouts.analysis.replay.lookup import find_row
from rollouts.base.errors import InputError
from rollouts.base.terminal import printable, quoted
from rollouts.scheduler import commands, events
from rollouts.store.reader import open_run
from rollouts.store.rows import decoded, turn_spans
from rollouts.store.run_dir import RunDir
from rollouts.store.tables import View

_Entry = events.Event | commands.Command


def story(run_dir: RunDir, name: str) -> str:
    with open_run(run_dir) as database:
        row = find_row(run_dir, database, name, "--show")
        with database.view() as view:
            sources = enumerate(view.config().tasks)
            number, source = next((n, e) for n, e in sources if e.name == row["source"])
            is_judged = source.is_judged or number in view.rewards().by_group
            timeline = _Timeline(row, is_judged, _first_kept_attempt(view, row))
            lines = [
                f"{seconds:9.1f} s  {line}"
                for seconds, entry in _entries(view)
                for line in timeline.lines(entry)
            ]
    title = f"{row['trajectory_id']}, of group {row['group_id']}: {row['outcome']}"
    parts = decoded(row)["reward_parts"] or {}
    lines += [f"reward part {name}: {value:.4g}" for name, value in parts.items()]
    return printable("\n".join([title, *lines, *filter(None, [row["grader_output"]])]))


def _first_kept_attempt(view: View, row: dict[str, Any]) -> int:
    """Returns the last attempt that started afresh. Later attempts continued from its turns."""
    starts = (e for _, e in _entries(view) if isinstance(e, commands.StartTrajectory))
    own = (e for e in starts if f"t{e.trajectory}" == row["trajectory_id"] and not e.keeps_turns)
    return max(each.attempt for each in own) if row["attempts"] > 1 else 1


def _entries(view: View) -> Iterator[tuple[float, _Entry]]:
    """Yields the journal's events and commands, each with the seconds since the first."""
    event, decided = map(msgspec.msgpack.Decoder, (events.Event, list[commands.Command]))
    began = None
    for number, entry in view.journal():
        began = began or entry.time
        try:
            both = (event.decode(entry.event), *decided.decode(entry.commands))
        except msgspec.ValidationError as error:
            raise InputError(f"event {number} is in another scheduler revision's terms.") from error
        for each in both:
            yield entry.time - began, each


class _Timeline:
    def __init__(self, row: dict[str, Any], is_judged: bool, first_attempt: int) -> None:
        self._is_judged = is_judged
        self._trajectory, self._group = int(row["trajectory_id"][1:]), int(row["group_id"][1:])
        self._source, self._first_attempt = row["source"], first_attempt
        self._turns = deque(_turns(row))
        self._judged_reward = row["reward"] if is_judged else None
        self._is_running = False
        self._sampling_with: tuple[int, int] | None = None

    def lines(self, each: _Entry) -> Iterator[str]:
        match each:
            case commands.DrawTask(group=self._group):
                yield f"task {each.index} of {self._source} asked for: {each.reason}"
            case events.TaskMissed(group=self._group):
                yield "that was of another source, which had no task ready"
            case events.TaskDrawn(group=self._group):
                yield f"task {each.task_id} drawn"
            case commands.JudgeGroup(group=self._group):
                yield f"its group goes to the judge: {each.reason}"
            case events.GroupJudged(group=self._group) if self._judged_reward is not None:
                rewards = ", ".join("none" if e is None else f"{e:.4g}" for e in each.rewards)
                yield f"the judge's rewards are {rewards}, and its own is {self._judged_reward:.4g}"
            case events.TrajectoryFinished(trajectory=self._trajectory) if self._is_judged:
                self._is_running = False
                yield f"attempt {each.attempt} ended: {each.stop_reason}"
            case commands.PauseEngines() if self._is_running:
                yield f"paused, though a tool call goes on: {each.reason}"
            case events.RunResumed() if self._is_running:
                yield "the run had stopped, and is resumed"
            case commands.StartUpdate():
                if any(member.trajectory == self._trajectory for member in each.members):
                    yield f"in the update from version {each.version}: {each.reason}"
            case events.TokensSampled(trajectory=self._trajectory):
                yield from self._sampled(each)
            case _ if getattr(each, "trajectory", None) == self._trajectory:
                if isinstance(each, commands.StartTrajectory):
                    self._is_running = True
                elif isinstance(each, events.AttemptEvent | commands.CancelTrajectory):
                    self._is_running = False
                yield _line(each)

    def _sampled(self, event: events.TokensSampled) -> Iterator[str]:
        if self._sampling_with != (event.attempt, event.version):
            self._sampling_with = (event.attempt, event.version)
            yield f"sampling with version {event.version}, at {event.total_tokens:,} tokens"
        turns = self._turns
        while event.attempt >= self._first_attempt and turns and turns[0][0] <= event.total_tokens:
            yield turns.popleft()[1]


def _turns(row: dict[str, Any]) -> Iterator[tuple[int, str]]:
    """Yields the total tokens sampled by the end of each completed turn, and its description."""
    totals = list(accumulate(each is not None for each in row["versions"]))
    texts = [quoted(message["content"]) for message in row["messages"]]
    turns = zip(row["turn_rewards"], turn_spans(row), strict=False)
    for turn, (reward, (_, span)) in enumerate(turns, 1):
        total = totals[span.stop - 1]
        answer = f"{texts[2 * turn]} after {row['wait_seconds'][turn]:.1f} s"
        yield total, f"turn {turn}: {texts[2 * turn - 1]} got {answer}, and reward {reward:.4g}"


def _line(each: _Entry) -> str:
    match each:
        case commands.StartTrajectory():
            where = f"on engine {each.engine} with rank {each.rank}"
            return f"attempt {each.attempt} started {where}: {each.reason}"
        case commands.RankTrajectory():
            return f"ranked {each.rank}: {each.reason}"
        case commands.MoveTrajectory():
            return f"moved to engine {each.engine}: {each.reason}"
        case commands.CancelTrajectory():
            return f"cancelled: {each.reason}"
        case commands.ReleaseTrajectory(advantage=None):
            return f"released: {each.reason}"
        case commands.ReleaseTrajectory():
            figures = f"baseline {each.baseline:.4g} and advantage {each.advantage:.4g}"
            return f"released with {figures}: {each.reason}"
        case commands.SettleTrajectory():
            return f"{each.outcome}: {each.reason}"
        case events.TrajectoryFinished():
            return f"attempt {each.attempt} ended with reward {each.reward:.4g}: {each.stop_reason}"
        case events.AttemptFailed():
            return f"attempt {each.attempt} failed: {each.reason}"
    return str(each)
