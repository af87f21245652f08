"""The four apps. Each public method is a tool, and the model reads its docstring."""

from datetime import datetime, timedelta
from typing import Any, Literal

from rollouts.envs.assignments.assistant.office import ME, Office, addresses, bounded, paged, stamp
from rollouts.envs.assignments.protocol import ToolError

CHANNELS = ("general", "planning", "money")
MAX_TITLE_CHARS = 100


class Mail:
    def __init__(self, office: Office) -> None:
        self._office = office

    async def list_mail(
        self, folder: Literal["inbox", "archive", "spam", "sent"] = "inbox", page: int = 1
    ) -> str:
        """List a folder, the newest first."""
        return self._listed("folder = ?", folder, page)

    async def search_mail(self, text: str, page: int = 1) -> str:
        """List the mail, in any folder, that has this text in its sender, subject or body."""
        return self._listed(
            "instr(lower(sender || ' ' || subject || ' ' || body), lower(?))", text, page
        )

    async def read_mail(self, id: int) -> str:
        """Read one mail."""
        mail = self._office.numbered("mail", id, "mail")
        self._office.rows("UPDATE mail SET is_read = 1 WHERE id = ? AND NOT is_read", id)
        form = "From: {sender}\nTo: {recipients}\nDate: {at}\nSubject: {subject}\n\n{body}"
        return form.format(**mail)

    async def send_mail(self, to: list[str], subject: str, body: str) -> str:
        """Send a new mail. It cannot be taken back."""
        return self._send(to, bounded(subject, MAX_TITLE_CHARS), bounded(body))

    async def reply_to_mail(self, id: int, body: str) -> str:
        """Reply to a mail's sender. It cannot be taken back."""
        mail = self._office.numbered("mail", id, "mail")
        return self._send([mail["sender"]], f"Re: {mail['subject']}", bounded(body), answers=id)

    async def forward_mail(self, id: int, to: list[str]) -> str:
        """Forward a mail. It cannot be taken back."""
        mail = self._office.numbered("mail", id, "mail")
        return self._send(to, f"Fwd: {mail['subject']}", mail["body"], forwards=id)

    async def move_mail(self, id: int, folder: Literal["inbox", "archive", "spam"]) -> str:
        """Move a mail that was received."""
        if self._office.numbered("mail", id, "mail")["folder"] == "sent":
            raise ToolError("sent mail stays where it is")
        self._office.rows("UPDATE mail SET folder = ? WHERE id = ?", folder, id)
        return f"Mail {id} is in {folder}."

    def _send(self, to: list[str], subject: str, body: str, **links: int) -> str:
        if not to:
            raise ToolError("a mail needs a recipient")
        envelope = {"at": self._office.now, "sender": ME, "recipients": addresses(to)}
        content = {"subject": subject, "body": body, "folder": "sent", "is_read": True}
        return f"Sent mail {self._office.add('mail', **envelope, **content, **links)}."

    def _listed(self, condition: str, value: str, page: int) -> str:
        rows = self._office.rows(f"SELECT * FROM mail WHERE {condition} ORDER BY id DESC", value)
        form = "{id} | {at} | {sender} | {subject}"
        return paged([form.format(**e) + " | unread" * (not e["is_read"]) for e in rows], page)


class Chat:
    def __init__(self, office: Office) -> None:
        self._office = office

    async def read_chat(self, channel: str, page: int = 1) -> str:
        """Read a channel, the newest message first."""
        query = "SELECT * FROM chat WHERE channel = ? ORDER BY id DESC"
        lines = [
            "{id} | {at} | {sender} | {text}".format(**each)
            + f" (in reply to {each['answers']})" * bool(each["answers"])
            for each in self._office.rows(query, _channel(channel))
        ]
        return paged(lines, page)

    async def post_in_chat(self, channel: str, text: str) -> str:
        """Post a new message. It cannot be taken back."""
        return self._post(_channel(channel), text, None)

    async def reply_in_chat(self, id: int, text: str) -> str:
        """Reply to a message. It cannot be taken back."""
        return self._post(self._office.numbered("chat", id, "message")["channel"], text, id)

    def _post(self, channel: str, text: str, answers: int | None) -> str:
        message = {"at": self._office.now, "sender": ME, "text": bounded(text), "answers": answers}
        return f"Posted message {self._office.add('chat', channel=channel, **message)}."


def _channel(name: str) -> str:
    if (channel := name.removeprefix("#").lower()) not in CHANNELS:
        raise ToolError(f"the channels are {', '.join(CHANNELS)}")
    return channel


class Calendar:
    def __init__(self, office: Office) -> None:
        self._office = office

    async def list_meetings(self, date: str, page: int = 1) -> str:
        """List the meetings of a day, given as YYYY-MM-DD."""
        return self._listed("substr(start, 1, 10) = ?", stamp(_moment(date))[:10], page)

    async def search_meetings(self, text: str, page: int = 1) -> str:
        """List the meetings that have this text in their title."""
        return self._listed("instr(lower(title), lower(?))", text, page)

    async def create_meeting(
        self, title: str, start: str, minutes: int, attendees: list[str]
    ) -> str:
        """Book a meeting, from YYYY-MM-DD HH:MM. You need not name yourself."""
        start, end = self._span(start, minutes)
        meeting = {"title": bounded(title.strip(), MAX_TITLE_CHARS), "start": start, "end": end}
        people = {"organizer": ME, "attendees": _others(attendees), "status": "accepted"}
        return self._shown(self._office.add("meetings", **meeting, **people))

    async def update_meeting(
        self,
        id: int,
        title: str | None = None,
        start: str | None = None,
        minutes: int | None = None,
        attendees: list[str] | None = None,
    ) -> str:
        """Change a meeting that you organize. A list of attendees replaces the old one."""
        old = self._own(id)
        length = (_moment(old["end"]) - _moment(old["start"])) // timedelta(minutes=1)
        self._office.rows(
            "UPDATE meetings SET title = ?, start = ?, end = ?, attendees = ? WHERE id = ?",
            bounded((title or old["title"]).strip(), MAX_TITLE_CHARS),
            *self._span(start or old["start"], length if minutes is None else minutes),
            old["attendees"] if attendees is None else _others(attendees),
            id,
        )
        return self._shown(id)

    async def cancel_meeting(self, id: int) -> str:
        """Cancel a meeting that you organize."""
        self._own(id)
        self._office.rows("UPDATE meetings SET status = 'cancelled' WHERE id = ?", id)
        return f"Cancelled meeting {id}."

    async def answer_invitation(self, id: int, answer: Literal["accepted", "declined"]) -> str:
        """Answer for a meeting that somebody else organizes."""
        if self._office.numbered("meetings", id, "meeting")["organizer"] == ME:
            raise ToolError("you organize that meeting")
        self._office.rows("UPDATE meetings SET status = ? WHERE id = ?", answer, id)
        return self._shown(id)

    def _own(self, number: int) -> Any:
        meeting = self._office.numbered("meetings", number, "meeting")
        if meeting["organizer"] != ME:
            raise ToolError(f"only {meeting['organizer']} can change that meeting")
        if meeting["status"] == "cancelled":
            raise ToolError("that meeting is cancelled")
        return meeting

    def _span(self, start: str, minutes: int) -> tuple[str, str]:
        if stamp(begins := _moment(start)) < self._office.now or begins.year > 9000:
            raise ToolError(f"it is {self._office.now}, and a meeting starts in the time ahead")
        if not 0 < minutes <= 24 * 60:
            raise ToolError("a meeting lasts from a minute to a day")
        return stamp(begins), stamp(begins + timedelta(minutes=minutes))

    def _shown(self, number: int) -> str:
        return self._listed("id = ?", number, 1)

    def _listed(self, condition: str, value: object, page: int) -> str:
        query = f"SELECT * FROM meetings WHERE status != 'cancelled' AND {condition} ORDER BY start"
        form = "{id} | {start} to {end} | {title} | by {organizer} | with {attendees} | {status}"
        return paged([form.format(**each) for each in self._office.rows(query, value)], page)


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip()).replace(tzinfo=None)
    except ValueError:
        raise ToolError(f"write {text!r:.40} as in 2031-03-03 or 2031-03-03 09:30") from None


def _others(attendees: list[str]) -> str:
    return addresses(each for each in attendees if each.strip().lower() != ME)


class Notes:
    def __init__(self, office: Office) -> None:
        self._office = office

    async def search_notes(self, text: str = "", page: int = 1) -> str:
        """List the titles of the notes that have this text."""
        query = (
            "SELECT * FROM notes WHERE instr(lower(title || ' ' || text), lower(?)) ORDER BY title"
        )
        return paged([each["title"] for each in self._office.rows(query, text)], page)

    async def read_note(self, title: str) -> str:
        """Read one note."""
        return str(self._note(title)["text"])

    async def write_note(self, title: str, text: str) -> str:
        """Create a note, or replace the whole text of one."""
        self._office.rows(
            "INSERT INTO notes VALUES (?, ?) ON CONFLICT DO UPDATE SET text = excluded.text",
            *(bounded(title.strip(), MAX_TITLE_CHARS), bounded(text).strip()),
        )
        return "Saved."

    async def delete_note(self, title: str) -> str:
        """Delete a note for good."""
        self._office.rows("DELETE FROM notes WHERE title = ?", self._note(title)["title"])
        return "Deleted."

    def _note(self, title: str) -> Any:
        if note := self._office.one("SELECT * FROM notes WHERE title = ?", title.strip()):
            return note
        raise ToolError(f"there is no note {title!r:.100}")
