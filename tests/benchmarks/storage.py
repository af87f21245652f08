"""Bytes that the store writes for one episode, at two lengths.

    python -m tests.benchmarks.storage FOLDER

Each piece is a commit of its own, which is the worst case. The bytes are those that the process
hands to the kernel, for the journal and then for the Parquet file.
"""

import sys
from pathlib import Path

import psutil

from rollouts.agent.reports import PieceAdded
from rollouts.scheduler import events
from rollouts.types.pieces import Prompted, Sampled, Stepped
from tests.benchmarks import free_actors
from tests.store.feeding import Feeder, new_store

TURN_TOKENS, OBSERVATION_TOKENS, SNAPSHOT = 100, 400, bytes(1000)


def play(feeder, tokens):
    def ids(count):
        return tuple(free_actors.some(free_actors.TOKENS, count))

    feeder.add(0, Prompted("x", ids(OBSERVATION_TOKENS)))
    for turn in range(tokens // (TURN_TOKENS + OBSERVATION_TOKENS)):
        logprobs = tuple(free_actors.some(free_actors.LOGPROBS, TURN_TOKENS))
        sampled = PieceAdded(0, 1, 2 * turn + 1, Sampled(ids(TURN_TOKENS), logprobs, 0))
        feeder.tell(sampled, events.TokensSampled(0, 1, 0, (turn + 1) * TURN_TOKENS))
        texts = ("word" * TURN_TOKENS, "word" * OBSERVATION_TOKENS)
        stepped = Stepped(*texts, 0.0, ids(OBSERVATION_TOKENS))
        feeder.tell(PieceAdded(0, 1, 2 * turn + 2, stepped, SNAPSHOT))
    feeder.tell(events.TrajectoryFinished(0, 1, 1.0, "terminated"))
    feeder.finish(1, 0.0)
    assert feeder.coordinator.status.ledger.trained == 2


if __name__ == "__main__":
    for tokens in (100_000, 1_000_000):
        folder = Path(sys.argv[1], str(tokens))
        with new_store(folder) as store:
            before = psutil.Process().io_counters().write_chars
            play(Feeder(store), tokens)
            written = psutil.Process().io_counters().write_chars - before
        kept = (folder / "journal/data.mdb").stat().st_size
        print(
            f"{tokens:,} tokens: {written / 1e6:.1f} MB written, {written / tokens:.0f} a token; "
            f"the journal's file is {kept / 1e6:.1f} MB"
        )
