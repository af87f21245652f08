"""The outside agent that plays one episode of a verifiers environment, or lists its tasks.

It runs in the Python that has verifiers, whose requirements conflict with Rollover's, so it
imports nothing of Rollover. A seat that names no harness gets verifiers' tool-calling loop with
no shell, and one that names no runtime runs here: verifiers' own default is a cloud service.
"""

import asyncio
import json
import os
import sys
from contextlib import redirect_stdout
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.harnesses.null.harness import NullHarness
from verifiers.v1.utils import loaders

__all__ = ["LocalHarness"]
MAX_ENDLESS_TASKS = 10_000


class _WithoutInstalling:
    """A runtime whose programs run in this Python, where verifiers would have uv fetch packages."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runtime, name)

    async def prepare_uv_script(self, script: str, *_: object, **__: object) -> list[str]:
        path = Path.cwd() / f"{sha256(script.encode()).hexdigest()}.py"
        if not path.exists():
            path.write_text(script)
        return [sys.executable, str(path)]


class LocalHarness(NullHarness):  # type: ignore[misc]
    async def setup(self, runtime: Any) -> None:
        """It has nothing to install."""

    async def launch(self, ctx: Any, trace: Any, runtime: Any, *rest: Any, **named: Any) -> Any:
        return await super().launch(ctx, trace, _WithoutInstalling(runtime), *rest, **named)


def load(name: str, options: dict[str, Any]) -> Any:
    if (path := Path(name)).is_absolute():
        is_project = path.is_dir() and not (path / "__init__.py").exists()
        root, name = str(path if is_project else path.parent), path.stem
        sys.path.insert(0, root)
        os.environ["PYTHONPATH"] = root  # for its tool servers
    options["taskset"] = options.get("taskset", {}) | {"id": name}
    has_harness = loaders.default_harness_id(name) != "bash"
    for seat, spec in agent_config_fields(loaders.resolve_env_config(options)).items():
        own = options.setdefault(seat, {})
        if "runtime" not in spec.model_fields_set or spec.runtime.type == "prime":
            own.setdefault("runtime", {"type": "subprocess"})
        is_plain = spec.harness.id == "null" if spec.harness else not has_harness
        if is_plain and own.get("runtime", {}).get("type", spec.runtime.type) == "subprocess":
            own["harness"] = own.get("harness", {}) | {"id": __name__}
    return loaders.load_environment(loaders.resolve_env_config(options))


async def play(env: Any, row: dict[str, Any]) -> float:
    kind = type(env.taskset).task_type()
    task = kind(kind.data_type().model_validate(row["data"]), env.config.taskset.task)
    client = EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    async with env.serving():
        episode = await env.run_episode(task, ModelContext(os.environ["OPENAI_MODEL"], client))
    if not env.complete(episode):
        errors = [*episode.errors, *(each for trace in episode.traces for each in trace.errors)]
        sys.exit(" ".join(f"{errors[0].type}: {errors[0].message}".split()) if errors else "failed")
    rewards: list[float] = [each.reward for each in episode.traces if each.agent.trainable]
    return sum(rewards) / max(1, len(rewards))


def main() -> None:
    name, options, *listing = sys.argv[1:]
    with redirect_stdout(sys.stderr):
        env = load(name, json.loads(bytes.fromhex(options)))
        if not listing:
            row = json.loads(Path(os.environ["ROLLOVER_TASK"]).read_bytes())
            Path(os.environ["ROLLOVER_REWARD"]).write_text(str(asyncio.run(play(env, row))))
            return
        tasks = [*islice(env.taskset, None if env.taskset.bounded else MAX_ENDLESS_TASKS)]
    for task in tasks:
        print(json.dumps({"data": task.data.model_dump(mode="json")}))


if __name__ == "__main__":
    main()
