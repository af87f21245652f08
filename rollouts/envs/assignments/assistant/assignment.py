"""The assistant assignment: delivers events over simulated days, and grades each day's end."""

from collections.abc import Sequence

from msgspec.structs import asdict

from rollouts.envs.assignments.assistant.apps import Calendar, Chat, Mail, Notes
from rollouts.envs.assignments.assistant.checks import Thing, check
from rollouts.envs.assignments.assistant.events import Agenda, OfficeEvent
from rollouts.envs.assignments.assistant.office import ME, Office
from rollouts.envs.assignments.protocol import Tool

MORNING, EVENING = "08:00", "18:00"

_CHANGED = """
SELECT kind, id FROM (SELECT * FROM things EXCEPT SELECT * FROM untouched)
UNION SELECT kind, id FROM (SELECT * FROM untouched EXCEPT SELECT * FROM things)
EXCEPT SELECT 'meeting', id FROM meetings  -- booked by mistake, and cancelled on the same day
    WHERE status = 'cancelled' AND id NOT IN (SELECT id FROM untouched WHERE kind = 'meeting')
"""


class Assistant:
    def __init__(self, agenda: Agenda) -> None:
        self._events = agenda.events
        office = self._office = Office(f"{agenda.events[0].at[:10]} {MORNING}")
        self.snapshot, self.restore = office.snapshot, office.restore
        for meeting in agenda.meetings:
            office.add("meetings", **asdict(meeting), status="accepted")
        for title, text in agenda.notes.items():
            office.add("notes", title=title, text=text)
            office.add("projects", title=title)
        office.rows("INSERT INTO untouched SELECT * FROM things")

    def tools(self) -> Sequence[Tool]:
        apps = [app(self._office) for app in (Mail, Calendar, Chat, Notes)]
        public = (getattr(e, name) for e in apps for name in vars(type(e)) if name[0] != "_")
        return [self.wait, *public]

    async def wait(self) -> str:
        """Let time pass until something arrives, or until the working day ends."""
        office = self._office
        now, arrived, is_evening = office.one("SELECT now, arrived, is_evening FROM clock")
        if arrived == len(self._events):
            return f"It is {now}. Nothing more will arrive."
        event = self._events[arrived]
        if event.at[:10] != now[:10]:
            if not is_evening:
                office.rows("UPDATE clock SET now = ?, is_evening = 1", f"{now[:10]} {EVENING}")
                return f"It is {office.now}. Finish today's work before you wait again."
            self._close_day()
        office.rows("UPDATE clock SET now = ?, arrived = ?, is_evening = 0", event.at, arrived + 1)
        return f"It is {event.at}. {self._deliver(arrived, event)}"

    async def grade(self) -> float:
        self._close_day()
        [met] = self._office.one("SELECT count(*) FROM verdicts WHERE verdict = 'met'")
        [damage] = self._office.one("SELECT damage FROM clock")
        return float(max(0, met - damage) / len(self._events))

    def _deliver(self, number: int, event: OfficeEvent) -> str:
        office, arrival = self._office, {"event": number, "at": event.at, "sender": event.sender}
        office.add("verdicts", event=number, verdict="due")
        if event.invitation:
            meeting = asdict(event.invitation) | {"event": number, "status": "invited"}
            self._leave_untouched("meeting", office.add("meetings", **meeting))
        if event.channel:
            message = office.add("chat", **arrival, channel=event.channel, text=event.text)
            self._leave_untouched("chat", message)
            return f"Message {message} has arrived in the channel {event.channel}."
        content = {"subject": event.subject, "body": event.text, "folder": "inbox"}
        mail = office.add("mail", **arrival, **content, recipients=ME, is_read=False)
        self._leave_untouched("mail", mail)
        return f"Mail {mail} has arrived from {event.sender}: {event.subject}"

    def _leave_untouched(self, kind: str, number: int) -> None:
        query = "INSERT INTO untouched SELECT * FROM things WHERE kind = ? AND id = ?"
        self._office.rows(query, kind, number)

    def _close_day(self) -> None:
        """Grade the day. A request that is met late earns nothing, but does not count as damage."""
        office, claimed = self._office, set[Thing]()
        for number, before in office.rows(
            "SELECT * FROM verdicts WHERE verdict IN ('due', 'missed')"
        ):
            finding, is_today = check(office, number, self._events[number]), before == "due"
            if is_today or finding.is_met:
                claimed.update(finding.claimed)
            verdict = ("met" if is_today else "late") if finding.is_met else "missed"
            office.rows("UPDATE verdicts SET verdict = ? WHERE event = ?", verdict, number)
        damaged = set(map(tuple, office.rows(_CHANGED))) - claimed
        office.rows("UPDATE clock SET damage = damage + ?", len(damaged))
        office.rows("DELETE FROM untouched")
        office.rows("INSERT INTO untouched SELECT * FROM things")
