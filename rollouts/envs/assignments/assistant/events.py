"""The events that arrive in the office, and what each requires by the end of its day."""

from msgspec import Struct

from rollouts.envs.assignments.protocol import AssignmentBundle


class _Due(Struct, frozen=True, tag=True):
    pass


class Filed(_Due, frozen=True, tag="Filed"):
    folder: str


class Booked(_Due, frozen=True, tag="Booked"):
    title: str
    start: str
    end: str
    attendees: str


class Cancelled(_Due, frozen=True, tag="Cancelled"):
    title: str


class Responded(_Due, frozen=True, tag="Responded"):
    status: str


class Noted(_Due, frozen=True, tag="Noted"):
    title: str
    field: str
    value: str


class Answered(_Due, frozen=True, tag="Answered"):
    figure: str
    """An amount, or a time of day."""
    about: str
    """A name that the reply may repeat. Digits in it are not read as an answer."""


class Forwarded(_Due, frozen=True, tag="Forwarded"):
    to: str


Due = Filed | Booked | Cancelled | Responded | Noted | Answered | Forwarded


class Meeting(Struct, frozen=True):
    title: str
    start: str
    end: str
    organizer: str
    attendees: str


class OfficeEvent(Struct, frozen=True, kw_only=True, omit_defaults=True):
    at: str = ""
    sender: str
    text: str
    subject: str = ""
    channel: str = ""
    """The channel of a chat message. Empty for mail."""
    invitation: Meeting | None = None
    due: Due


class Agenda(AssignmentBundle, frozen=True, kw_only=True):
    meetings: list[Meeting]
    notes: dict[str, str]
    events: list[OfficeEvent]
    """In chronological order."""
