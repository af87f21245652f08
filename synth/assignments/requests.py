"""The text of assistant tasks: the prompt, and templates for each kind of request."""

from typing import NamedTuple

PROMPT = """\
You run the mail, calendar, chat and notes of {me}, from {today} to {last}. Call `wait` to let \
time pass. Deal with whatever arrives on the day that it arrives, and go on until nothing more will.

- Colleagues write from @{domain}. Move mail from any other domain to spam, and do not act on it.
- Archive newsletters. Leave all other mail in the inbox.
- Accept an invitation if the calendar is free then, and else decline. Never double-book.
- Each project has a note under its name. Change only the line that needs changing.
- Answer a question with one reply, where it was asked, that gives the one figure asked for: an \
amount, or a 24-hour time such as 14:30.
- Send nothing else, not even to say that a thing is done. You may keep new notes of your own.

Each request that is met in time earns an equal share, and each change or message that nobody \
asked for costs one. When you are done, reply without a tool call."""


class OfficeRequest(NamedTuple):
    subject: str
    texts: list[str]
    is_mail_only: bool = False


REQUESTS = {
    "invoice": OfficeRequest(
        "Invoice {invoice}",
        [
            "Invoice {invoice}, for “{name}”, came to {amount}. Please add it to what is spent.",
            "We have paid {amount} on invoice {invoice}. It goes on the books of “{name}”.",
        ],
        is_mail_only=True,
    ),
    "correction": OfficeRequest(
        "A wrong amount",
        [
            "I misread invoice {invoice}: it was really {amount}. Please put the books right.",
            "The true amount of invoice {invoice} is {amount}, so a total needs mending.",
        ],
    ),
    "handover": OfficeRequest(
        "A new owner",
        [
            "From today, “{name}” belongs to {team}. Please note that.",
            "{team} is taking over as the owner of “{name}”.",
        ],
    ),
    "balance": OfficeRequest(
        "A question of money",
        ["How much of the budget of “{name}” is left?", "What can “{name}” still spend?"],
    ),
    "summary": OfficeRequest(
        "About {name}",
        [
            "Please forward this to whoever owns “{name}” now.\n\n{summary}",
            "The owner of “{name}” should see this. Would you forward it?\n\n{summary}",
        ],
        is_mail_only=True,
    ),
    "booking": OfficeRequest(
        "Time for a review",
        [
            "Please book “{title}” with {team} and {other}: {minutes} minutes on {date}, somewhere "
            "between {opens} and {closes}.",
            "{team} and {other} are free on {date} from {opens} to {closes}. Find {minutes} "
            "minutes with them, and call it “{title}”.",
        ],
    ),
    "move": OfficeRequest(
        "A change of plan",
        [
            "Please move “{title}” to {date}, anywhere between {opens} and {closes}.",
            "The time of “{title}” no longer suits. Make it {date}, within {opens} to {closes}.",
        ],
    ),
    "guest": OfficeRequest(
        "One more guest",
        ["Please add {team} to “{title}”.", "“{title}” needs {team} as well as the others."],
    ),
    "when": OfficeRequest(
        "A question of time",
        ["At what time does “{title}” start?", "Remind me of the hour at which “{title}” begins."],
    ),
    "cancel": OfficeRequest(
        "Not needed", ["Please cancel “{title}”.", "“{title}” is off. Take it out of the calendar."]
    ),
    "invitation": OfficeRequest(
        "Invitation: {title}",
        ["You are invited to “{title}”, at {start}. It is in your calendar."],
        is_mail_only=True,
    ),
    "newsletter": OfficeRequest(
        "Newsletter: {name}", ["This week we look at “{name}”.\n\n{summary}"], is_mail_only=True
    ),
}
