"""An expert assistant. It knows how requests are worded, and learns all else through its tools."""

import re
from datetime import datetime, timedelta

from synth.assignments.requests import REQUESTS
from tests.playing import call

PATTERNS = [
    (kind, re.compile(re.sub(r"\\{(\w+)\\}", r"(?P<\1>.+?)", re.escape(text)) + "$"))
    for kind, request in REQUESTS.items()
    for text in request.texts
]


def secretary(prompt):
    while "Nothing more" not in (news := (yield call("wait"))):
        if mail := re.search(r"Mail (\d+) has arrived from (\S+):", news):
            number = int(mail[1])
            if not mail[2].endswith("@corp.example"):
                yield call("move_mail", id=number, folder="spam")
                continue
            yield from _deal_with(number, (yield from _body(number)), in_chat=False)
        elif message := re.search(r"Message (\d+) has arrived in the channel (\w+)", news):
            newest = (yield call("read_chat", channel=message[2])).split("\n")[0]
            yield from _deal_with(int(message[1]), newest.split(" | ", 3)[3], in_chat=True)


def understood(text):
    [found] = [(kind, e.groupdict()) for kind, pattern in PATTERNS if (e := pattern.match(text))]
    return found


def _body(number):
    return (yield call("read_mail", id=number)).partition("\n\n")[2]


def _deal_with(number, text, in_chat):
    kind, facts = understood(text)
    if kind == "newsletter":
        yield call("move_mail", id=number, folder="archive")
    elif "title" in facts:
        figure = yield from _calendar(kind, facts)
    else:
        figure = yield from _project(kind, facts, number)
    if kind in ("when", "balance"):
        tool, key = ("reply_in_chat", "text") if in_chat else ("reply_to_mail", "body")
        about = facts.get("title") or facts["name"]
        yield call(tool, id=number, **{key: f"For {about}, it is {figure}."})


def _project(kind, facts, number):
    was = 0
    if kind == "correction":
        found = yield call("search_mail", text=f"Invoice {facts['invoice']}")
        _, invoice = understood((yield from _body(int(found.split("\n")[-1].split()[0]))))
        facts["name"], was = invoice["name"], int(invoice["amount"])
    text = yield call("read_note", title=facts["name"])
    note = dict(line.split(": ", 1) for line in text.split("\n"))
    if kind == "balance":
        return f"{int(note['Budget']) - int(note['Spent']):,}"
    if kind == "summary":
        return (yield call("forward_mail", id=number, to=[note["Owner"]]))
    if kind == "handover":
        note["Owner"] = facts["team"]
    else:
        note["Spent"] = int(note["Spent"]) + int(facts["amount"]) - was
    text = "\n".join(f"{field}: {value}" for field, value in note.items())
    return (yield call("write_note", title=facts["name"], text=text))


def _meetings(tool, **arguments):
    meetings, page = [], 1
    while True:
        listed = yield call(tool, **arguments, page=page)
        for line in re.findall(r"(?m)^\d.*", listed):
            number, span, title, _, people, status = line.split(" | ")
            start, end = map(datetime.fromisoformat, span.split(" to "))
            meetings.append((int(number), start, end, title, people[5:].split(", "), status))
        if not re.search(rf"\(Page {page} of (?!{page}\.)", listed):
            return meetings
        page += 1


def _is_free(day, start, end):
    return not any(e[5] == "accepted" and e[1] < end and start < e[2] for e in day)


def _gap(facts, length):
    day = yield from _meetings("list_meetings", date=facts["date"])
    start = datetime.fromisoformat(f"{facts['date']} {facts['opens']}")
    while not _is_free(day, start, start + length):
        start += timedelta(minutes=5)
    assert f"{start + length:%H:%M}" <= facts["closes"]
    return f"{start:%Y-%m-%d %H:%M}"


def _calendar(kind, facts):
    title = facts["title"]
    if kind == "invitation":
        day = yield from _meetings("list_meetings", date=facts["start"][:10])
        [(number, start, end, *_)] = [e for e in day if str(e[1])[:16] == facts["start"]]
        answer = "accepted" if _is_free(day, start, end) else "declined"
        return (yield call("answer_invitation", id=number, answer=answer))
    if kind == "booking":
        minutes, people = int(facts["minutes"]), [facts["team"], facts["other"]]
        start = yield from _gap(facts, timedelta(minutes=minutes))
        return (
            yield call(
                "create_meeting", title=title, start=start, minutes=minutes, attendees=people
            )
        )
    found = yield from _meetings("search_meetings", text=title)
    [(number, start, end, _, people, _)] = [each for each in found if each[3] == title]
    if kind == "move":
        yield call("update_meeting", id=number, start=(yield from _gap(facts, end - start)))
    elif kind == "guest":
        yield call("update_meeting", id=number, attendees=[*people, facts["team"]])
    elif kind == "cancel":
        yield call("cancel_meeting", id=number)
    return f"{start:%H:%M}"
