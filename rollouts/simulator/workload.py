"""Episodes as token counts and waits, read from a file or generated to match published lengths."""

import random
import re
from collections import Counter
from difflib import get_close_matches
from math import exp, log, sqrt
from pathlib import Path
from statistics import fmean
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from rollouts.base.errors import InputError
from rollouts.base.seeds import derive_seed
from rollouts.base.text_file import json_lines

MAX_TOKENS = 10**9
Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]

_FORMAT = (
    'A workload is JSONL, with lines like {"group": "a", "prompt_tokens": 900, "turns": '
    '[{"output_tokens": 240, "observation_tokens": 50, "tool_seconds": 4.2}]}.'
)


class WorkloadTurn(Struct, frozen=True, gc=False):
    output_tokens: Tokens
    observation_tokens: Tokens = 0
    tool_seconds: Seconds = 0.0


class WorkloadEpisode(Struct, frozen=True, gc=False):
    group: str | int
    prompt_tokens: Tokens
    turns: Annotated[tuple[WorkloadTurn, ...], Meta(min_length=1)]
    setup_seconds: Seconds = 0.0

    @property
    def sampled_tokens(self) -> int:
        return sum(turn.output_tokens for turn in self.turns)

    @property
    def context_tokens(self) -> int:
        """The context's final length. The last observation is never shown to the model."""
        observed = sum(turn.observation_tokens for turn in self.turns[:-1])
        return self.prompt_tokens + self.sampled_tokens + observed


class Workload:
    def __init__(
        self, name: str, episodes: list[WorkloadEpisode], keeps_order: bool = False
    ) -> None:
        """With `keeps_order`, the first epoch is in the given order. Later ones are shuffled."""
        groups: dict[str | int, list[WorkloadEpisode]] = {}
        for episode in episodes:
            groups.setdefault(episode.group, []).append(episode)
        self.name = name
        self.groups = list(groups.values())
        self.group_size = Counter(map(len, self.groups)).most_common(1)[0][0]
        self.longest_context = max(episode.context_tokens for episode in episodes)
        # A mean of group means, because each group is drawn equally often, whatever its size.
        self.mean_tokens = fmean(
            fmean(episode.sampled_tokens for episode in group) for group in self.groups
        )
        self._keeps_order = keeps_order
        self._order: tuple[tuple[int, int] | None, list[list[WorkloadEpisode]]] = (None, [])

    def draw(self, index: int, size: int, seed: int) -> list[WorkloadEpisode]:
        """Returns `size` episodes of one group, cycling through the group if its size differs."""
        epoch, place = divmod(index, len(self.groups))
        if self._order[0] != (seed, epoch):
            order = self.groups.copy()
            if epoch or not self._keeps_order:
                random.Random(derive_seed(seed, epoch)).shuffle(order)
            self._order = ((seed, epoch), order)
        group = self._order[1][place]
        return [group[(epoch * size + member) % len(group)] for member in range(size)]


def read_workload(path: Path) -> Workload:
    episodes = []
    for number, line in json_lines(path).items():
        try:
            row = msgspec.json.decode(line)
            episode = msgspec.convert(row, WorkloadEpisode, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"{path}, line {number}: {error}. {_FORMAT}") from error
        except (msgspec.DecodeError, RecursionError) as error:
            found = re.search(r"byte (\d+)", str(error))
            place = int(found[1]) if found else 0
            near = line[max(0, place - 20) : place + 20]
            raise InputError(f"{path}, line {number}: {error}, near {near!r}. {_FORMAT}") from error
        for turn in row["turns"]:  # a misspelt key would otherwise read as 0
            if unknown := turn.keys() - set(WorkloadTurn.__struct_fields__):
                raise InputError(f"{path}, line {number}: unknown key {min(unknown)!r}. {_FORMAT}")
        if misspelt := get_close_matches("setup_seconds", row.keys() - {"setup_seconds"}, 1, 0.85):
            raise InputError(f"{path}, line {number}: write {misspelt[0]!r} as 'setup_seconds'.")
        if not episode.sampled_tokens:
            raise InputError(f"{path}, line {number}: has no output tokens. Remove the line.")
        episodes.append(episode)
    if not episodes:
        raise InputError(f"{path}: holds no episodes. {_FORMAT}")
    return Workload(str(path), episodes)


class _Lengths(NamedTuple):
    requests: int
    group_size: int
    mean: int
    longest: int


REASONING = {
    "reasoning:moonlight": _Lengths(3200, 8, 22_386, 65_536),
    "reasoning:qwen2-vl": _Lengths(9600, 16, 7_615, 40_960),
    "reasoning:kimi-k2": _Lengths(6400, 8, 38_959, 98_304),
}
"""The Seer paper's three workloads."""
REASONING_PROMPT_TOKENS = 1000
LOG_SPREAD = 0.8
BETWEEN_GROUPS = 0.75
"""The share of the log lengths' variance that siblings have in common."""


def reasoning_workload(name: str) -> Workload:
    """Generates single turns with log-normal lengths that have the paper's maximum and mean."""
    requests, size, mean, longest = REASONING[name]
    rng = random.Random(name)
    shared = [rng.gauss(0, sqrt(BETWEEN_GROUPS)) for _ in range(requests // size)]
    scores = [each + rng.gauss(0, sqrt(1 - BETWEEN_GROUPS)) for each in shared for _ in range(size)]

    def lengths(centre: float) -> list[int]:
        return [min(longest, 1 + int(exp(centre + LOG_SPREAD * score))) for score in scores]

    low, high = 0.0, log(longest)
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if fmean(lengths(middle)) < mean else (low, middle)
    episodes = [
        WorkloadEpisode(number // size, REASONING_PROMPT_TOKENS, (WorkloadTurn(length),))
        for number, length in enumerate(lengths(high))
    ]
    return Workload(name, episodes)
