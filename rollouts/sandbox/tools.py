"""The built-in tools. Each method of `SandboxTools` is one, and the model reads its docstring."""

from collections.abc import Awaitable, Callable

from rollouts.sandbox.protocol import CommandResult
from rollouts.sandbox.workspace import Workspace

_LIMITS = {
    "time": "It was stopped: it took too long.",
    "memory": "It was stopped: it used too much memory.",
    "output": "It was stopped: it printed too much.",
    "disk": "It wrote too much, so its largest files were removed.",
}


class SandboxTools:
    def __init__(self, workspace: Workspace) -> None:
        self._sandbox = workspace.sandbox

    async def bash(self, command: str) -> str:
        """Run a command in a new shell, in the workspace. Files that it leaves there are kept."""
        return _describe(await (await self._sandbox()).run(command))

    async def python(self, code: str) -> str:
        """Run a Python program in the workspace, and see what it prints."""
        return _describe(await (await self._sandbox()).run("python3 -", code.encode()))

    async def read_file(self, path: str) -> str:
        """Read a file of the workspace."""
        return (await (await self._sandbox()).read(path)).decode(errors="replace")

    async def write_file(self, path: str, content: str) -> str:
        """Create or replace a file of the workspace."""
        await (await self._sandbox()).write({path: content.encode()})
        return f"Wrote {path}."

    async def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace text that stands exactly once in a file of the workspace."""
        content = await (await self._sandbox()).read(path)
        if (count := content.count(old.encode())) != 1:
            return f"Error: that text stands {count} times in {path}."
        await (await self._sandbox()).write({path: content.replace(old.encode(), new.encode())})
        return f"Edited {path}."


def for_programming(workspace: Workspace) -> list[Callable[..., Awaitable[str]]]:
    tools = SandboxTools(workspace)
    return [tools.bash, tools.write_file, tools.edit_file]


def _describe(outcome: CommandResult) -> str:
    status = f"Exit status {outcome.exit_code}." if outcome.exit_code else ""
    ending = _LIMITS[outcome.limit] if outcome.limit else status
    return "\n".join(filter(None, (outcome.output.rstrip("\n"), ending))) or "(no output)"
