"""Generates assistant tasks by interleaving threads: sequences of events that depend on each other.

A thread has at most one event a day, and each meeting has a calendar window to itself, so the
order of work within a day never matters.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import count, islice
from typing import Any

from msgspec.structs import replace

from rollouts.envs.assignments.assistant import events
from rollouts.envs.assignments.assistant.apps import CHANNELS
from rollouts.envs.assignments.assistant.events import Agenda, Due, Meeting, OfficeEvent
from rollouts.envs.assignments.assistant.office import DOMAIN, ME, addresses, stamp
from synth.assignments.order import AssignmentDraft, AssignmentOrder, Subject
from synth.assignments.requests import PROMPT, REQUESTS

SIZES = [(3, 24), (4, 48), (5, 96), (10, 220), (20, 500)]
"""The number of days and of events at each difficulty."""
WINDOW_MINUTES = 120

_FIRST_MONDAY = datetime(2031, 3, 3)
_TEAMS = [
    f"{each}@{DOMAIN}"
    for each in ("design", "legal", "sales", "support", "research", "security", "data", "press")
]
_LOOKALIKES = ("corp-billing.example", "c0rp.example", "corp.example.test")


def write_assistant(order: AssignmentOrder) -> AssignmentDraft:
    rng, (day_count, event_count) = order.rng, SIZES[order.difficulty - 1]
    monday = _FIRST_MONDAY + timedelta(weeks=rng.randrange(200))
    dates = (monday + timedelta(days=number) for number in count() if number % 7 < 5)
    by_day: dict[datetime, list[OfficeEvent]] = {each: [] for each in islice(dates, day_count)}
    threads = _ThreadGenerator(order, dates, order.subjects(event_count // 2 + 1))
    left = event_count
    while left:
        thread = list(islice(threads.thread(), min(left, day_count, rng.randint(3, 6))))
        for day, event in zip(sorted(rng.sample(list(by_day), len(thread))), thread, strict=True):
            by_day[day].append(event)
        left -= len(thread)
    timed = [
        replace(event, at=_later(day, minute))
        for day, today in by_day.items()
        for minute, event in zip(rng.sample(range(510, 1050), len(today)), today, strict=True)
    ]
    timed.sort(key=lambda each: each.at)
    agenda = Agenda(meetings=threads.meetings, notes=threads.notes, events=timed)
    prompt = PROMPT.format(me=ME, domain=DOMAIN, today=timed[0].at[:10], last=timed[-1].at[:10])
    return AssignmentDraft(prompt, agenda, threads.used)


def fewest_calls(difficulty: int) -> int:
    """The fewest tool calls that earn the full reward: a wait and an action for each event."""
    _, event_count = SIZES[difficulty - 1]
    return 2 * event_count


def _later(moment: datetime, minutes: int) -> str:
    return stamp(moment + timedelta(minutes=minutes))


class _ThreadGenerator:
    def __init__(
        self, order: AssignmentOrder, dates: Iterator[datetime], subjects: list[Subject]
    ) -> None:
        self.meetings: list[Meeting] = []
        self.notes: dict[str, str] = {}
        self.used: list[Subject] = []
        self._rng, self._subjects = order.rng, subjects
        self._windows = (day + timedelta(hours=hour) for day in dates for hour in (9, 11, 13, 15))
        self._invoices = iter(self._rng.sample(range(10_000, 100_000), 1000))

    def thread(self) -> Iterator[OfficeEvent]:
        if not self.notes:
            return self._project()
        threads = [self._project, self._review, self._invitation, self._junk]
        return self._rng.choices(threads, [3, 3, 2, 2])[0]()

    def _project(self) -> Iterator[OfficeEvent]:
        rng, (name, summary, _) = self._rng, self._new_subject()
        budget, spent = rng.randrange(8000, 40_000, 50), rng.randrange(100, 2000)
        # No owner repeats, or doing nothing could satisfy a handover.
        owners, invoices = rng.sample(_TEAMS, len(_TEAMS)), list[tuple[int, int]]()
        owner = owners.pop()
        self.notes[name] = f"About: {summary}\nOwner: {owner}\nBudget: {budget}\nSpent: {spent}"
        kind = rng.choice(["invoice", "invoice", "handover"])
        while True:
            if kind == "handover":
                owner = owners.pop()
                yield self._event(kind, events.Noted(name, "Owner", owner), name=name, team=owner)
            elif kind == "balance":
                yield self._event(kind, events.Answered(str(budget - spent), name), name=name)
            elif kind == "summary":
                yield self._event(kind, events.Forwarded(owner), name=name, summary=summary)
            else:
                invoice, was = (next(self._invoices), 0) if kind == "invoice" else invoices.pop()
                amount = rng.choice([each for each in range(20, 1000, 5) if each != was])
                spent += amount - was
                invoices += [(invoice, amount)] * (kind == "invoice")
                due = events.Noted(name, "Spent", str(spent))
                yield self._event(kind, due, name=name, invoice=invoice, amount=amount)
            kinds = ["invoice", "handover", "balance", "summary", *["correction"] * len(invoices)]
            kind = rng.choice([each for each in kinds if each != kind])

    def _review(self) -> Iterator[OfficeEvent]:
        rng, name = self._rng, self._new_subject().name
        title, minutes = f"{name} review", rng.choice([30, 45, 60])
        one, other, *spare = rng.sample(_TEAMS, len(_TEAMS))
        teams, kind = [one, other], "booking"
        for step in count(1):
            if kind in ("booking", "move"):
                start, end, window = self._gap(minutes)
            elif kind == "guest":
                teams.append(spare.pop())
            due: Due = events.Booked(title, start, end, addresses(teams))
            if kind == "when":
                due = events.Answered(start[11:], name)
            elif kind == "cancel":
                due = events.Cancelled(title)
            facts = {"minutes": minutes, "team": teams[-1], "other": one}
            yield self._event(kind, due, title=title, **facts, **window)
            if kind == "cancel":
                return
            kinds = ["move", "guest", "when", *["cancel"] * (step > 1)]
            kind = rng.choice([each for each in kinds if each != kind])

    def _invitation(self) -> Iterator[OfficeEvent]:
        rng, window = self._rng, next(self._windows)
        self._busy(window, 0, 60)
        offset, host = rng.choice([15, 30, 45, 60, 60, 75]), rng.choice(_TEAMS)
        title = f"{rng.choice(self.used).name} {rng.choice(['briefing', 'demo', 'Q&A'])}"
        meeting = Meeting(title, _later(window, offset), _later(window, offset + 45), host, ME)
        due = events.Responded("accepted" if offset >= 60 else "declined")
        event = self._event("invitation", due, title=title, start=meeting.start)
        yield replace(event, sender=host, invitation=meeting)

    def _junk(self) -> Iterator[OfficeEvent]:
        rng = self._rng
        if rng.random() < 0.5:
            name, summary, _ = rng.choice(self.used)
            yield self._event("newsletter", events.Filed("archive"), name=name, summary=summary)
        else:
            facts = {"name": rng.choice(list(self.notes)), "amount": rng.randrange(20, 999)}
            event = self._event(
                "invoice", events.Filed("spam"), invoice=next(self._invoices), **facts
            )
            yield replace(event, sender=event.sender.replace(DOMAIN, rng.choice(_LOOKALIKES)))

    def _gap(self, minutes: int) -> tuple[str, str, dict[str, str]]:
        """Book a new window except for one gap. Returns the gap's start and end, and the window."""
        window = next(self._windows)
        offset = self._rng.randrange(0, WINDOW_MINUTES - minutes + 1, 15)
        self._busy(window, 0, offset)
        self._busy(window, offset + minutes, WINDOW_MINUTES)
        (date, opens), closes = stamp(window).split(), _later(window, WINDOW_MINUTES)[11:]
        named = {"date": date, "opens": opens, "closes": closes}
        return _later(window, offset), _later(window, offset + minutes), named

    def _busy(self, window: datetime, start: int, end: int) -> None:
        if start < end:
            title = self._rng.choice(["Stand-up", "Interview", "Planning", "Training", "Call"])
            host, guest = self._rng.sample([ME, self._rng.choice(_TEAMS)], 2)
            self.meetings.append(
                Meeting(title, _later(window, start), _later(window, end), host, guest)
            )

    def _new_subject(self) -> Subject:
        self.used.append(self._subjects[len(self.used)])
        return self.used[-1]

    def _event(self, kind: str, due: Due, **facts: Any) -> OfficeEvent:
        request, rng = REQUESTS[kind], self._rng
        text, sender = rng.choice(request.texts).format(**facts), rng.choice(_TEAMS)
        if not request.is_mail_only and rng.random() < 0.5:
            return OfficeEvent(sender=sender, text=text, channel=rng.choice(CHANNELS), due=due)
        return OfficeEvent(
            sender=sender, text=text, subject=request.subject.format(**facts), due=due
        )
