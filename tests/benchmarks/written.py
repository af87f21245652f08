"""A real model's tasks: the yield, the tokens, and how many planted wrong answers are rejected.

    python -m tests.benchmarks.written URL MODEL FOLDER GRAPH:HOPS:COUNT...

A wrong answer is another phrase of the draft's own passage, so it is in the source. It is planted
in each draft that reached the solver, whether or not the solver found the true one.
"""

import asyncio
import re
import sys
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from synth.endpoint import Endpoint, ModelOptions
from synth.tasks import written
from synth.tasks.answer_checks import check_answer
from synth.tasks.gates import RejectedError, mentions
from synth.tasks.steps import Steps
from synth.wording import written_text
from tests.sites import synthesize

_PHRASE = re.compile(r"(?<=[a-z,] )(?:[A-Z][\w.+/-]*\w(?: [A-Z]\w+)*|\d+(?:\.\d+)*)")


async def planted(claims, endpoint):
    verdicts = Counter()
    for claim in claims:
        phrases = set(_PHRASE.findall(claim.passages[-1]))
        names = (claim.answer, *claim.aliases)
        for wrong in (e for e in phrases if not any(mentions(name, e) for name in names)):
            try:
                await check_answer(Steps(endpoint), claim._replace(answer=wrong, aliases=()))
                print(f"passed: {claim.question} {wrong}, and not {claim.answer}")
                verdicts["passed"] += 1
            except RejectedError:
                verdicts["rejected"] += 1
    return verdicts


def measure(options, graph, out, hops, count):
    claims = []

    async def recording(steps, claim):
        try:
            await check_answer(steps, claim)
        except RejectedError:
            claims.append(claim)
            raise
        claims.append(claim)

    began, mix = time.monotonic(), {"types": {"written": 1}, "hops": {hops: 1}}
    with patch.object(written, "check_answer", recording):
        report, _ = synthesize(graph, out, count, mix, model=options)
    print(written_text(report, out), f"in {time.monotonic() - began:.0f} s")
    print("planted:", dict(asyncio.run(planted(claims, Endpoint(options, graph)))), flush=True)


if __name__ == "__main__":
    url, model, folder, *jobs = sys.argv[1:]
    for graph, hops, count in (each.rsplit(":", 2) for each in jobs):
        out = Path(folder, f"{Path(graph).name}-{hops}.jsonl")
        measure(ModelOptions(url, model), Path(graph), out, hops, int(count))
