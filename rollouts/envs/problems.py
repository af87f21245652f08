"""Finds the prompt, the answer and any tests in a row of a user's task file.

Where a row could be read in two ways, it is refused. Every refusal is a `ValueError`, whose reason
follows the row's place.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from rollouts.config import SourceConfig
from rollouts.envs.messages import Message, as_text, read_messages
from rollouts.rewards.answers import reference_answer
from rollouts.rewards.tests import CommandTests, PythonTests
from rollouts.rowfiles.keys import MESSAGES, lookup, unpacked
from rollouts.sandbox.protocol import path_parts

Keys = Sequence[Sequence[str]]
"""In order of precedence. A row may not have two of one rank that differ."""

PROMPT_KEYS: Keys = [
    ["prompt"],
    ["messages"],
    ["question", "problem", "instruction", "input"],
    ["text", "query"],
]
ANSWER_KEYS: Keys = [
    ["reward_model.ground_truth"],
    ["ground_truth", "answer", "label", "final_answer", "expected_answer"],
    ["solution"],
    ["target", "output"],
]
_PARTS_OF_A_QUESTION = ("choices", "options", "context", "passage")


class Problem(Struct, frozen=True):
    messages: tuple[Message, ...]
    answer: Any = None
    """Without any working that its row gives. For code, the reference solution."""
    tests: PythonTests | CommandTests | None = None
    files: Mapping[str, bytes] = {}
    """What its workspace holds at first."""
    deliverables: tuple[str, ...] = ()
    """The files that a judge reads in place of the reply."""

    def reference_replies(self) -> list[str]:
        """Its answer in the usual forms, of which one should earn the full reward."""
        if self.answer is None or (self.tests and self.tests.is_on_workspace):
            return []
        answer = self.answer[0] if self.answer and isinstance(self.answer, list) else self.answer
        marked = [f"\\boxed{{{answer}}}\n#### {answer}", f"<answer>{answer}</answer>"]
        return [str(answer)] if self.tests else [*marked, str(answer)]


def problem_of(row: Mapping[str, Any], source: SourceConfig) -> Problem:
    is_unread = source.rewards == ("agent",) and not any("{prompt}" in e for e in source.agent)
    if is_unread:
        return Problem((), files=files_of(row, "files"))
    messages, files = _messages(row, source), files_of(row, "files")
    if source.is_judged:
        return Problem(messages, files=files, deliverables=_deliverables(row))
    tests = _tests(row, messages[-1].content)
    if tests and (cases := _texts(row, "test_list")):  # or nothing would name the function
        content = f"{messages[-1].content}\n\nYour code should pass this test:\n{cases[0]}"
        messages = (*messages[:-1], Message("user", content))
    answer = None
    if source.rewards or not tests:
        answer = answer_of(row, source.answer_key, bool(source.functions))
    if tests and (answer is None or source.rewards == ("tests",)):
        answer = lookup(row, "canonical_solution") or lookup(row, "code")
    return Problem(messages, answer, tests, files)


def answer_of(row: Mapping[str, Any], key: str | None, is_for_function: bool) -> Any:
    """For a user's function, which sees the whole row, the first of two answers will do."""
    answers = _first_rank(row, [[key]] if key else ANSWER_KEYS)
    if key and not answers:
        raise ValueError(f"has no {key} ({keys_text(row)}). Check answer_key")
    for name, value in answers.items():
        is_worked = name in ("answer", "solution") if is_for_function else "." not in name
        answers[name] = reference_answer(value) if is_worked and isinstance(value, str) else value
    if not is_for_function and len(set(map(str, answers.values()))) > 1:
        raise ValueError(f"has {' and '.join(answers)}. Say which is the answer, with answer_key")
    return next(iter(answers.values()), None)


def files_of(row: Mapping[str, Any], key: str) -> dict[str, bytes]:
    files = lookup(row, key)
    texts = (
        {p: text for p, text in files.items() if text is not None} if type(files) is dict else {}
    )
    if not all(isinstance(each, str) for each in texts.values()):
        return {}  # it is some other column of the user's
    for path in texts:
        try:
            path_parts(path)
        except ValueError as error:
            raise ValueError(f"has a bad path in {key}: {error}") from error
    return {path: as_text(text).encode() for path, text in texts.items()}


def keys_text(row: Mapping[str, Any]) -> str:
    return f"its keys: {', '.join(row)[:200] or 'none'}"


def _first_rank(row: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    for rank in keys:
        values = {key: lookup(row, key) for key in rank}
        if given := {key: value for key, value in values.items() if value is not None}:
            return {key: value for key, value in given.items() if str(value).strip()}
    return {}


def _messages(row: Mapping[str, Any], source: SourceConfig) -> tuple[Message, ...]:
    found = _first_rank(row, [[source.prompt_key]] if source.prompt_key else PROMPT_KEYS)
    if not found:
        wanted = source.prompt_key or "prompt"
        raise ValueError(
            f"has no {wanted}, or an empty one ({keys_text(row)}). Set prompt_key or env"
        )
    [(key, prompt), *others] = found.items()
    if any(other != prompt for _, other in others):
        raise ValueError(f"has {' and '.join(found)}. Say which is the prompt, with prompt_key")
    for unseen in _PARTS_OF_A_QUESTION if key == "question" and not source.prompt_key else ():
        if lookup(row, unseen):
            raise ValueError(
                f"has {unseen}, which the model would not see. Make it part of the question, or "
                'set prompt_key = "question" to leave it out'
            )
    if (
        isinstance(prompt, str)
        and MESSAGES.match(prompt)
        and isinstance(prompt := unpacked(prompt), str)
    ):
        raise ValueError(f"has messages in {key} that cannot be read. Write them as JSON")
    if not isinstance(prompt, str | list):
        raise ValueError(f"has a {key} that is neither text nor a list of messages")
    messages = read_messages(
        prompt if type(prompt) is list else [{"role": "user", "content": prompt}]
    )
    if not messages or messages[-1].role != "user":
        raise ValueError(f"has a {key} that does not end with a user's message. Remove the rest")
    system = lookup(row, "system")
    if system and isinstance(system, str) and messages[0].role != "system":
        return Message("system", as_text(system)), *messages
    return messages


def _tests(row: Mapping[str, Any], prompt: str) -> PythonTests | CommandTests | None:
    test, entry_point = lookup(row, "test"), lookup(row, "entry_point")
    hidden = files_of(row, "test_files")
    if command := lookup(row, "test_command"):
        return CommandTests(as_text(str(command)), hidden, str(lookup(row, "test_output") or ""))
    if cases := _texts(row, "test_list"):
        setup = [*_texts(row, "test_imports"), *_texts(row, "test_setup_code")]
        return PythonTests("\n".join([*setup, *cases]))
    if not (test and isinstance(test, str)):
        return None
    if lookup(row, "files") not in (None, ""):
        return PythonTests(test, hidden, is_on_workspace=True)
    if re.search(r"(?m)^def check\(", test) and not re.search(r"(?m)^\s*check\(", test):
        if not entry_point:
            raise ValueError("has a test that defines check, and no entry_point to give it")
        return PythonTests(f"{test}\ncheck({entry_point})\n", stub=prompt)
    return PythonTests(test, stub=prompt if entry_point else "") if "assert" in test else None


def _deliverables(row: Mapping[str, Any]) -> tuple[str, ...]:
    value = lookup(row, "deliverables") or []
    paths = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in paths):
        raise ValueError("has deliverables that are not a list of paths")
    try:
        return tuple("/".join(path_parts(each)) for each in paths)
    except ValueError as error:
        raise ValueError(f"has a bad path in deliverables: {error}") from error


def _texts(row: Mapping[str, Any], key: str) -> list[str]:
    value = lookup(row, key) or []
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in values):
        raise ValueError(f"has a {key} that is not a list of Python statements")
    return [as_text(each) for each in values]
