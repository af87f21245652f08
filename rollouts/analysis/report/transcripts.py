"""Decodes a trajectory's stored tokens, and labels each sampled token with its version."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from msgspec import Struct
from tokenizers import Tokenizer

from rollouts.analysis.report.protocol import Row
from rollouts.base.errors import InputError
from rollouts.base.terminal import printable

COLUMNS = ["trajectory_id", "task_id", "outcome", "stop_reason", "reward", "advantage"]
COLUMNS += ["trained_at", "segment_starts", "token_ids", "versions", "logprobs"]
MAX_TOKENS = 10_000
"""A longer transcript has its middle left out, unless `--show` names it."""
MAX_MEMBER_TOKENS = 2_000
"""The same for one that stands beside its siblings."""
CHARACTER_BYTES = 4

_TO_ESCAPE = re.compile("[^\\t\\r\\u00a0\\u200c\\u200d\\u202f\\u3000]+")
"""Matches the text to escape: all but the spaces and joiners that ordinary text contains."""

Decode = Callable[[Sequence[int]], str]


class Read(Struct, frozen=True, tag=True):
    """Tokens that the model was given."""

    text: str


class Drawn(Struct, frozen=True, tag=True):
    version: int
    texts: list[str]
    """The text of each token. It is empty for a token that ends in the middle of a character."""
    logprobs: list[float]


class Remark(Struct, frozen=True, tag=True):
    text: str


Part = Read | Drawn | Remark


class TokenTranscript(Struct, frozen=True, kw_only=True):
    id: str
    task: str
    outcome: str
    stop_reason: str | None
    reward: float | None
    advantage: float | None
    trained_at: int | None
    parts: list[Part]


def decoder(tokenizer: Path | None) -> Decode:
    if tokenizer is None:
        return lambda ids: "".join(f"[{each}]" for each in ids)
    try:
        loaded = Tokenizer.from_file(str(tokenizer))
    except Exception as error:  # it raises nothing narrower
        raise InputError(f"{tokenizer}: is damaged ({error}). Restore it from a copy.") from error
    return lambda ids: loaded.decode(ids, skip_special_tokens=False)


def transcript_of(row: Row, decode: Decode, most: int | None) -> TokenTranscript:
    """One of over `most` tokens has its middle left out."""
    length = len(row["token_ids"])
    if most is None or length <= most:
        parts = list(_parts(row, range(length), decode))
    else:
        gap = f"{length - most:,} tokens are left out. --show {row['trajectory_id']} has all."
        ends = (range(most // 2), range(length - most // 2, length))
        parts = [*_parts(row, ends[0], decode), Remark(gap), *_parts(row, ends[1], decode)]
    return TokenTranscript(
        id=row["trajectory_id"],
        task=_escaped(row["task_id"]),
        outcome=row["outcome"],
        stop_reason=row["stop_reason"] and _escaped(row["stop_reason"]),
        reward=row["reward"],
        advantage=row["advantage"],
        trained_at=row["trained_at"],
        parts=parts,
    )


def _parts(row: Row, places: range, decode: Decode) -> Iterator[Part]:
    ids, versions, rewritten = row["token_ids"], row["versions"], set(row["segment_starts"][1:])
    segment = 0

    def kind(place: int) -> tuple[int, int | None]:
        nonlocal segment
        segment += place in rewritten
        return segment, versions[place]

    for (_, version), alike in groupby(places, key=kind):
        run = list(alike)
        start, end = run[0], run[-1] + 1
        if start in rewritten:
            yield Remark("The context is rewritten, and begins again here.")
        if version is None:
            yield Read(_escaped(decode(ids[start:end])))
        else:
            logprobs = [round(each, 3) for each in row["logprobs"][start:end]]
            yield Drawn(version, list(_texts(ids, start, end, decode)), logprobs)


def _texts(ids: list[int], start: int, end: int, decode: Decode) -> Iterator[str]:
    """What each token adds to the text, as it is decoded after the one before it."""
    lead, done = max(0, start - 1), start
    for place in range(start + 1, end + 1):
        before, text = decode(ids[lead:done]), decode(ids[lead:place])
        if text.endswith("\ufffd") and place - done < CHARACTER_BYTES and place < end:
            yield ""
        else:
            yield _escaped(
                text[len(before) :] if text.startswith(before) else decode(ids[done:place])
            )
            lead, done = done, place


def _escaped(text: str) -> str:
    """Invisible characters are spelled out, so that none can hide or reorder the others."""
    return _TO_ESCAPE.sub(lambda found: printable(found[0]), text)
