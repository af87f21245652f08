"""A task's row as an outside agent may see it: without its answers, solutions and tests."""

import json
import re
from typing import Any

from rollouts.base.row_keys import plain_key, unpacked
from rollouts.config.sources.files import AgentSource

_SECRET_WORDS = re.compile(
    r"\b(answer|solution|truth|label|test|testcase|unittest|patch|expected|gold|golden|reference"
    r"|reward|rationale|explanation|rubric|verification|correct|secret|hidden|sol|ans|gt|diff|fixed|eval"
    r"|grader|flag|(target|output) text)s?\b"
)
_SECRET_KEYS = {
    *("target", "targets", "output", "outputs", "inputs", "inputoutput", "code", "result"),
    *("response", "completion", "chosen", "reasoning", "cot", "equation", "formula"),
    *("failtopass", "passtopass", "groundtruth", "generations"),
}


def row_for_agent(row: str, source: AgentSource) -> str:
    """Removes the row's secrets, unless the agent grades itself or is unconfined."""
    if source.grades_itself or not source.confined:
        return row
    if allowed := set(map(plain_key, source.agent_keys)):
        named_only = {k: v for k, v in json.loads(row).items() if plain_key(k) in allowed}
        return json.dumps(named_only, ensure_ascii=False)
    shown = {plain_key(each) for each in ("files", source.prompt_key or "prompt")}
    named = plain_key((source.answer_key or "").rpartition(".")[2])

    def without_secrets(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: without_secrets(v) for k, v in value.items() if not _is_secret(k, named)}
        if isinstance(value, list):
            return list(map(without_secrets, value))
        is_packed = isinstance(value, str) and isinstance(table := unpacked(value), dict)
        return (
            json.dumps(kept) if is_packed and (kept := without_secrets(table)) != table else value
        )

    kept = {
        key: value if plain_key(key) in shown else without_secrets(value)
        for key, value in json.loads(row).items()
        if plain_key(key) in shown or not _is_secret(key, named)
    }
    return json.dumps(kept, ensure_ascii=False, default=str)


def _is_secret(key: object, named: str) -> bool:
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(key))).lower()
    name = plain_key(str(key).rpartition(".")[2])
    return (
        name in _SECRET_KEYS or bool(named and name == named) or bool(_SECRET_WORDS.search(words))
    )
