"""Checks whether an event's request was met, and says which changes that event accounts for."""

import re
from typing import NamedTuple, assert_never

from rollouts.envs.assignments.assistant import events
from rollouts.envs.assignments.assistant.office import ME, Office

Thing = tuple[str, int | str]
"""A kind and an id, as in the view `things`."""

_TIME = re.compile(r"(?<![\d:])(\d{1,2}):(\d\d)")
_AMOUNT = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")


class EventResult(NamedTuple):
    is_met: bool
    claimed: list[Thing] = []  # noqa: RUF012
    """What this event lets the agent change, even wrongly, without it counting as damage."""


def check(office: Office, number: int, event: events.OfficeEvent) -> EventResult:
    match due := event.due:
        case events.Filed():
            mail = office.one("SELECT * FROM mail WHERE event = ?", number)
            return EventResult(mail["folder"] == due.folder, [("mail", mail["id"])])
        case events.Responded():
            meeting = office.one("SELECT * FROM meetings WHERE event = ?", number)
            return EventResult(meeting["status"] == due.status, [("meeting", meeting["id"])])
        case events.Booked() | events.Cancelled():
            return _meeting(office, due)
        case events.Noted():
            return _note(office, due)
        case events.Answered():
            kind, text = ("chat", "text") if event.channel else ("mail", "body")
            if not (reply := _first(office, kind, "answers", number)):
                return EventResult(False)
            return EventResult(_figures(reply[text], due) == {due.figure}, [(kind, reply["id"])])
        case events.Forwarded():
            mail = _first(office, "mail", "forwards", number)
            if mail and mail["recipients"] == due.to:
                return EventResult(True, [("mail", mail["id"])])
            return EventResult(False)  # mail forwarded to the wrong person is damage
    assert_never(due)


def _first(office: Office, table: str, link: str, number: int) -> dict[str, str] | None:
    """The first reply to or forward of an event. Only it counts, or guessing would pass."""
    asked = f"SELECT id FROM {table} WHERE event = ?"
    row = office.one(f"SELECT * FROM {table} WHERE {link} = ({asked}) ORDER BY id", number)
    return dict(row) if row else None


def _figures(reply: str, due: events.Answered) -> set[str]:
    reply = re.sub(re.escape(due.about), " ", reply, flags=re.IGNORECASE)
    if ":" in due.figure:
        return {f"{hours:0>2}:{minutes}" for hours, minutes in _TIME.findall(reply)}
    return set(map(_plain, _AMOUNT.findall(reply)))


def _plain(amount: str) -> str:
    return re.sub(r",|\.0+$", "", amount)


def _meeting(office: Office, due: events.Booked | events.Cancelled) -> EventResult:
    meetings = office.rows(
        "SELECT m.*, state LIKE 'accepted%' AS was_booked FROM meetings m "
        "LEFT JOIN untouched u ON kind = 'meeting' AND u.id = m.id "
        "WHERE organizer = ? AND title = ? COLLATE NOCASE",
        *(ME, due.title),
    )
    live = [each for each in meetings if each["status"] != "cancelled"]
    claimed: list[Thing] = [("meeting", e["id"]) for e in meetings if e not in live[1:]]
    if isinstance(due, events.Cancelled):
        return EventResult(not live and any(each["was_booked"] for each in meetings), claimed)
    found = [(each["start"], each["end"], each["attendees"]) for each in live]
    return EventResult(found == [(due.start, due.end, due.attendees)], claimed)


def _note(office: Office, due: events.Noted) -> EventResult:
    now = office.one("SELECT text FROM notes WHERE title = ?", due.title)
    before = office.one("SELECT state FROM untouched WHERE kind = 'note' AND id = ?", due.title)
    (values, rest), (old_values, old_rest) = (_split(e[0] if e else "", due) for e in (now, before))
    is_intact = rest == old_rest and len(values) == len(old_values)
    return EventResult(is_intact and values == [due.value], [("note", due.title)] * is_intact)


def _split(text: str, due: events.Noted) -> tuple[list[str], list[str]]:
    """Split a note into the values of the requested field, and its other lines."""
    lines, start = [each.strip() for each in text.split("\n") if each.strip()], f"{due.field}:"
    values = [_plain(each.removeprefix(start).strip()) for each in lines if each.startswith(start)]
    return values, [each for each in lines if not each.startswith(start)]
