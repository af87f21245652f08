"""The time and memory of `rollover crawl` at two sizes, and the rate of `rollover synth`.

    python -m tests.benchmarks.synthesis SITE_FOLDER FOLDER [--copies 10]

The larger site is made of copies, each with its lower-case letters swapped in a way of its own, so
that no page or concept is a duplicate. Times are those of whole commands, start-up included.
"""

import argparse
import random
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from string import ascii_lowercase

import psutil

from tests.sites import serve_folder

_KEPT = re.compile(rb"(<[^>]*>|&\w+;)")


def make_copies(site, folder, copies):
    letters = ascii_lowercase.encode()
    tables = [
        bytes.maketrans(letters, bytes(random.Random(n).sample(letters, 26))) for n in range(copies)
    ]
    for path in site.rglob("*.html"):
        pieces = _KEPT.split(path.read_bytes())
        texts = pieces[::2]
        for number, table in enumerate(tables):
            pieces[::2] = [each.translate(table) for each in texts] if number else texts
            copy = folder / str(number) / path.relative_to(site)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(b"".join(pieces))


def measured(*words):
    """Seconds, and the peak of the memory of all its processes, with shared pages counted once."""
    began, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, "-m", "launch", *map(str, words)])
    while True:
        with suppress(psutil.NoSuchProcess):
            everyone = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in everyone))
        with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            assert process.wait(1) == 0
            return time.monotonic() - began, peak / 1e9


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("site", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--copies", type=int, default=10)
    options = parser.parse_args()
    folder, results = options.folder, {}
    make_copies(options.site, folder / "site", options.copies)
    with serve_folder(folder / "site") as url:
        seeds = [f"{url}{number}/" for number in range(options.copies)]
        results["the site"] = measured("crawl", seeds[0], "--graph", folder / "one")
        results["the site again"] = measured("crawl", seeds[0], "--graph", folder / "one")
        results["all copies"] = measured("crawl", *seeds, "--graph", folder / "all")
    out = ["--out", folder / "tasks.jsonl", "--type=browse", "--count=3000"]
    results["3,000 browse tasks"] = measured("synth", "--graph", folder / "one", *out)
    for name, (seconds, gigabytes) in results.items():
        print(f"{name}: {seconds:.1f} s, {gigabytes:.2f} GB")
    print(f"the copies take {results['all copies'][0] / results['the site'][0]:.1f} times as long")


if __name__ == "__main__":
    main()
