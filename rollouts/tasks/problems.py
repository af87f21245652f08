"""Finds the prompt, the answer and any tests in a row of a user's task file.

An ambiguous row is refused. Every refusal is a `ValueError`, whose message is worded to follow
the row's file and line.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import replace

from rollouts.base.row_keys import MESSAGES, lookup, unpacked
from rollouts.config.sources.files import AgentSource, HarborSource, PromptSource
from rollouts.rewards.answers import reference_answer
from rollouts.sandbox.protocol import path_parts
from rollouts.types.messages import Message, as_text, read_messages
from rollouts.types.problems import (
    CommandTests,
    HarborTask,
    Image,
    Problem,
    ProgramTests,
    PythonTests,
    Tests,
)

Keys = Sequence[Sequence[str]]
"""Groups of keys, in order of precedence. Two keys of one group may not differ in a row."""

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
_PARTS_OF_A_QUESTION = ("choices", "options", "context", "passage", "article", "story", "table")
_MEDIA_KEYS = ("images", "image", "videos", "video", "audios", "audio")


def problem_of(row: Mapping[str, Any], source: PromptSource) -> Problem:
    if isinstance(source, HarborSource):
        task = msgspec.convert(row["harbor"], HarborTask)
        files = {path: each.data for path, each in task.files.items()}
        return Problem(
            (Message("user", row["prompt"]),), files=files, image=task.image, harbor=task
        )
    problem = _problem_of(row, source)
    name, workdir = lookup(row, "docker_image"), lookup(row, "workdir") or ""
    is_tested = problem.tests and "tests" in (source.rewards or ["tests"])
    if not (name and isinstance(name, str)) or (isinstance(source, AgentSource) and not is_tested):
        return problem
    return replace(problem, image=Image(as_text(name), as_text(str(workdir))))


def _problem_of(row: Mapping[str, Any], source: PromptSource) -> Problem:
    is_unread = (
        isinstance(source, AgentSource)
        and source.rewards == ("agent",)
        and not any("{prompt}" in e for e in source.agent)
    )
    if is_unread:
        return Problem((), files=files_of(row, "files"))
    messages, files = _messages(row, source), files_of(row, "files")
    _refuse_unused(row, source)
    if source.is_judged:
        return Problem(messages, files=files, deliverables=_deliverables(row))
    tests = _tests(row, messages[-1].content)
    if not (tests or source.functions):
        tests = _program_tests(row, source)
    if tests and (cases := _texts(row, "test_list")):  # a test shows the function's name
        content = f"{messages[-1].content}\n\nYour code should pass this test:\n{cases[0]}"
        messages = (*messages[:-1], Message("user", content))
    answer = None
    if source.rewards or not tests:
        answer = answer_of(row, source.answer_key, bool(source.functions))
    if tests and (answer is None or source.rewards == ("tests",)):
        answer = lookup(row, "canonical_solution") or lookup(row, "code")
    return Problem(messages, answer, tests, files)


def answer_of(row: Mapping[str, Any], key: str | None, is_for_function: bool) -> Any:
    """Finds the row's answer. Conflicting answers are refused, unless a user's function grades."""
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
        return {}  # an unrelated column with the same name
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


def _messages(row: Mapping[str, Any], source: PromptSource) -> tuple[Message, ...]:
    found = _first_rank(row, [[source.prompt_key]] if source.prompt_key else PROMPT_KEYS)
    if not found:
        wanted = source.prompt_key or "prompt"
        raise ValueError(
            f"has no {wanted}, or an empty one ({keys_text(row)}). Set prompt_key or env"
        )
    [(key, prompt), *others] = found.items()
    if any(other != prompt for _, other in others):
        raise ValueError(f"has {' and '.join(found)}. Say which is the prompt, with prompt_key")
    if key in PROMPT_KEYS[2] and not source.prompt_key and isinstance(prompt, str):
        body = lookup(row, "body")
        prompt = f"{body} {prompt}" if isinstance(body, str) and body not in prompt else prompt
        for unseen in _PARTS_OF_A_QUESTION:
            parts = value if isinstance(value := lookup(row, unseen) or [], list) else [value]
            if not all(str(each) in prompt for each in parts):
                raise ValueError(
                    f"has {unseen}, which the model would not see. Make it part of the {key}, or "
                    f'set prompt_key = "{key}" to leave it out'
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


def _refuse_unused(row: Mapping[str, Any], source: PromptSource) -> None:
    """Refuses a row with data that would be ignored. An outside agent may use media."""
    for key in () if isinstance(source, AgentSource) else _MEDIA_KEYS:
        if isinstance(value := lookup(row, key), list | dict) and value:
            raise ValueError(f"has {key}, and the model is shown only text. Remove that row or key")
    if lookup(row, "reward_model.style") == "model" and not source.rewards:
        raise ValueError(
            'has reward_model.style = "model", and would be graded by a rule. Set reward to a '
            'function or to "judge"'
        )


def _program_tests(row: Mapping[str, Any], source: PromptSource) -> ProgramTests | None:
    """Finds input/output tests, as in APPS, TACO and CodeContests: in a column or the answer."""
    keys = [source.answer_key] if source.answer_key else ["input_output", *chain(*ANSWER_KEYS[:2])]
    values = (unpacked(e) if isinstance(e := lookup(row, key), str) else e for key in keys)
    for table in (each for each in (*values, row) if isinstance(each, Mapping)):
        inputs, outputs = lookup(table, "inputs"), lookup(table, "outputs")
        if not (isinstance(inputs, list) and isinstance(outputs, list)):
            continue
        if lookup(table, "fn_name"):
            raise ValueError("has inputs and outputs for a function, fn_name. Write it a test")
        texts = [
            "\n".join(map(str, e)) if isinstance(e, list) else str(e) for e in (*inputs, *outputs)
        ]
        if len(inputs) != len(outputs):
            raise ValueError(f"has {len(inputs)} inputs, and {len(outputs)} outputs")
        texts = list(map(as_text, texts))
        return ProgramTests(tuple(zip(texts[: len(inputs)], texts[len(inputs) :], strict=True)))
    return None


def _tests(row: Mapping[str, Any], prompt: str) -> Tests | None:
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
