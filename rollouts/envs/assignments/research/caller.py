"""The program in the grading sandbox that calls a solution. It is never told the right answers."""

import json
import sys
import traceback
from pathlib import Path
from typing import Any


def main(job: str) -> None:
    name, calls = json.loads(job)
    sys.path.insert(0, "")
    try:
        function = getattr(__import__("solution"), name)
        answer = json.dumps({"results": [function(*each) for each in calls]}, default=_plain)
    except BaseException as error:
        lines = traceback.format_exception(error)
        answer = json.dumps({"fault": "".join(lines[2:] or lines[-1:])[-1000:].strip()})
    Path("answer.json").write_text(answer)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)
