"""An audit of a task file. It reads the file and its bundles, and none of the gates' verdicts.

    python -m tests.benchmarks.audit TASKS.jsonl [--site FOLDER]

With the site's own files, a second one-search baseline ranks whole pages with a BM25 of its own.
"""

import argparse
import asyncio
import re
from collections import Counter, defaultdict
from functools import cache
from math import log
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace
from selectolax.lexbor import LexborHTMLParser

from rollouts.envs.synthesized.browsing import is_right
from rollouts.envs.synthesized.factory import SynthesizedEnvs
from rollouts.tasks.bundles import bundles_beside, read_bundle
from rollouts.types.synthesized import SynthesizedRow
from synth.tasks.solver import solve


def holds(text, answer):
    return bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text, re.IGNORECASE))


def share(found):
    found = list(found)
    return sum(map(bool, found)) / len(found) if found else None


def audit(file):
    """Each figure is a share of the tasks that it applies to."""
    return asyncio.run(_audit(file))


def rows_of(file):
    return msgspec.json.Decoder(SynthesizedRow).decode_lines(file.read_bytes())


async def _audit(file):
    rows, built_in = rows_of(file), SynthesizedEnvs()
    bundle = cache(lambda name: read_bundle(bundles_beside(file), name))
    answered = [row for row in rows if row.type not in ("repair", "navigate")]
    common = [answer for answer, _ in Counter(row.answer for row in answered).most_common(20)]

    def env(row):
        return built_in.environment(row, bundle(row.bundle))

    async def solved(row):
        is_told = row.type in ("repair", "written", "navigate")
        return await solve(row if is_told else replace(row, answer=""), env(row))

    async def revealed(row):
        """By the best of several searches. A comparison's names are in its prompt anyway."""
        queries = [row.prompt, " ".join(row.clues), row.clues[0], row.clues[-1]]
        if row.type == "written":  # its last clue is the sentence that has the answer
            queries = [row.prompt, row.clues[0]]
        shown = [(await env(row).step(f"search {each}")).observation for each in queries]
        return holds(re.sub(r"\[#\d+\]", "", "\n".join(shown)), row.answer)

    async def hedged(row):
        guesses = [row.answer, *row.clues, *common]
        steps = [
            await env(row).step(f"answer {each.join(guesses)}") for each in (", ", " or ", " ")
        ]
        return any(step.reward for step in steps)

    def constant(some):
        return max((share(is_right(each, row) for row in some) for each in common), default=0)

    hidden = [row for row in answered if row.hops > 1 and row.type != "compare"]
    picks = ("least", "most")
    return {
        "tasks": len(rows),
        "distinct prompts": len({row.prompt for row in rows}),
        "multi-hop": sum(row.hops > 1 for row in rows),
        "solved": share([await solved(row) for row in rows]),
        "answer in the prompt": share(
            holds(row.prompt, row.answer) for row in rows if not row.form.startswith(picks)
        ),
        "one search": share([await revealed(row) for row in hidden]),
        "a constant answer": constant(answered),
        "a list of guesses": share([await hedged(row) for row in answered]),
    }


def page_search(file, folder):
    """How often the best page for a trail's prompt has the answer, or is the answer's own."""
    texts = {
        path.relative_to(folder).as_posix(): LexborHTMLParser(path.read_bytes()).body.text()
        for path in folder.rglob("*.html")
    }
    counts = {name: Counter(re.findall(r"\w+", text.lower())) for name, text in texts.items()}
    mean, postings = sum(each.total() for each in counts.values()) / len(counts), defaultdict(dict)
    for name, words in counts.items():
        damping = 1.2 * (0.25 + 0.75 * words.total() / mean)
        for word, count in words.items():
            postings[word][name] = 2.2 * count / (count + damping)

    def is_found(row):
        scores = Counter()
        for word in re.findall(r"\w+", row.prompt.lower()):
            rarity = log(1 + (len(texts) - len(postings[word]) + 0.5) / (len(postings[word]) + 0.5))
            scores.update({name: rarity * each for name, each in postings[word].items()})
        [(best, _)] = scores.most_common(1)
        return f"/{best}" == urlsplit(row.sources[-1]).path or holds(texts[best], row.answer)

    rows = [row for row in rows_of(file) if row.hops > 1 and row.type != "compare"]
    return {
        f"one search of whole pages, {name}": share(map(is_found, some))
        for name, some in {"all": rows, "browse": [e for e in rows if e.type == "browse"]}.items()
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("file", type=Path)
    parser.add_argument("--site", type=Path)
    options = parser.parse_args()
    found = audit(options.file) | (page_search(options.file, options.site) if options.site else {})
    for name, value in found.items():
        print(f"{name}: {value:.2%}" if isinstance(value, float) else f"{name}: {value}")


if __name__ == "__main__":
    main()
