"""The MCP servers that a harness names."""

import os
import re
import shlex
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.config.values import Move, Text, is_script


class McpServer(Struct, frozen=True, kw_only=True):
    url: Text | None = None
    command: Text | tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Text, ...] = ()
    token_env: Text | None = None
    tools: tuple[Text, ...] = ()
    shared: bool = False

    @property
    def words(self) -> tuple[str, ...]:
        is_line = isinstance(self.command, str)
        return (*(shlex.split(str(self.command)) if is_line else self.command), *self.args)

    @property
    def name(self) -> str:
        return self.url or " ".join(Path(each).name for each in self.words)

    def with_code_moved(self, move: Move) -> "McpServer":
        words = tuple(move(each) if is_script(each) else each for each in self.words)
        return replace(self, command=words, args=())


McpEntry = Text | tuple[str, ...] | McpServer
"""A URL, a command, or a table."""


def server_of(entry: McpEntry) -> McpServer:
    if isinstance(entry, McpServer):
        return entry
    is_url = isinstance(entry, str) and "://" in entry.split()[0]
    return McpServer(url=str(entry)) if is_url else McpServer(command=entry)


def anchored_server(entry: McpEntry, folder: Path, key: str) -> McpServer:
    try:
        words = (server := server_of(entry)).words
    except (ValueError, IndexError) as error:
        raise InputError(f"{key}: {entry!r} is no command. Give its words as a list.") from error
    if bool(server.url) == bool(words):
        raise InputError(f"{key}: give a server either a url or a command.")
    if server.url and not re.match("https?://[^@/]+(/|$)", server.url):
        raise InputError(
            f'{key}: write a URL as "http://127.0.0.1:8000/mcp", and any key in token_env.'
        )
    words = tuple(
        os.path.normpath(folder / e) if is_script(e) or e.startswith(("./", "../")) else e
        for e in words
    )
    return replace(server, command=words, args=())
