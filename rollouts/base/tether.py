"""Commands whose whole process group ends with their parent, however that ends."""

import os
import sys

_UNTIL_STDIN_CLOSES = 'exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) & exec "$@" 3<&-'


def tethered(name: str, *command: str) -> list[str]:
    """Wraps `command` so that its process group is killed when its standard input closes.

    Start the result in a new session, with a pipe as standard input. No shell interprets the
    command's words. `name` begins the error message if the command cannot be run.
    """
    return ["/bin/sh", "-c", _UNTIL_STDIN_CLOSES, name, *command]


def search_path(python: str = sys.executable) -> str:
    """A PATH on which the programs beside that interpreter come first."""
    folders = (os.path.dirname(python), os.environ.get("PATH", os.defpath))  # noqa: PTH120
    return os.pathsep.join(filter(None, folders))  # a bare name has no folder, not even "."
