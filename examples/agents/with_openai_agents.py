"""A coding agent on OpenAI's Agents SDK, which speaks the Responses API."""

import subprocess
import sys

from agents import Agent, Runner, function_tool


@function_tool
def bash(command: str) -> str:
    """Run a shell command in the repository."""
    return subprocess.getoutput(command)


coder = Agent(
    name="coder", instructions="Mend the repository, and say when you are done.", tools=[bash]
)
print(Runner.run_sync(coder, sys.argv[1]).final_output)
