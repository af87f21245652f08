"""A coding agent on Anthropic's SDK, with thinking and streaming."""

import subprocess
import sys

import anthropic

BASH = {
    "name": "bash",
    "description": "Run a shell command in the repository.",
    "input_schema": {"type": "object", "properties": {"command": {"type": "string"}}},
}

client, messages = anthropic.Anthropic(), [{"role": "user", "content": sys.argv[1]}]
while True:
    with client.messages.stream(
        model="any",
        max_tokens=4096,
        thinking={"type": "enabled", "budget_tokens": 2048},
        system="Mend the repository, and say when you are done.",
        tools=[BASH],
        messages=messages,
    ) as stream:
        reply = stream.get_final_message()
    results = [
        {
            "type": "tool_result",
            "tool_use_id": block.id,
            "content": subprocess.getoutput(str(block.input.get("command"))),
        }
        for block in reply.content
        if block.type == "tool_use"
    ]
    if not results:
        break
    messages += [
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": results},
    ]
