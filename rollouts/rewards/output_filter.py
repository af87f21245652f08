"""The program inside the sandbox that runs hidden tests, however much they print.

It forwards the start and the end of their output, and searches all of it for an expected text.
"""

import json
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path

NOT_PRINTED = 113
"""The exit status when the tests exit with 0 but do not print the expected text."""


def main() -> None:
    command, given, wanted, kept_bytes, sitecustomize = json.load(sys.stdin)
    if sitecustomize:
        os.environ["PYTHONPATH"] = os.environ["ROLLOVER_GUARD"] = folder = tempfile.mkdtemp()
        os.environ |= {"ROLLOVER_WORKSPACE": str(Path.cwd())}
        Path(folder, "sitecustomize.py").write_text(sitecustomize)
    with tempfile.TemporaryFile() as stdin:
        stdin.write(given.encode())
        stdin.seek(0)
        tests = subprocess.Popen(
            ["bash", "-c", command], stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    assert tests.stdout
    text, recent, tail, left = wanted.encode(), b"", b"", kept_bytes
    is_found, reads_after_end = not text, 32  # a leftover server may hold the pipe open
    while reads_after_end:
        has_ended = tests.poll() is not None
        reads_after_end -= has_ended
        if select.select([tests.stdout], [], [], 0 if has_ended else 0.05)[0]:
            if not (chunk := os.read(tests.stdout.fileno(), 2**16)):
                break
            recent = recent[-len(text) - 1 :] + chunk
            is_found = is_found or text in recent
            os.write(1, chunk[:left])
            tail, left = (tail + chunk[left:])[-kept_bytes:], max(0, left - len(chunk))
    os.write(1, tail)
    status = tests.wait()
    sys.exit((128 - status if status < 0 else status) or (0 if is_found else NOT_PRINTED))


if __name__ == "__main__":
    main()
