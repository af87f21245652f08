"""Scores how similar a page is to the reference, in structure, pixels and behaviour."""

import io
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollouts.envs.assignments.web.layout import Item

SAME_COLOUR = 24
"""The most that a colour channel (0 to 255) may differ for two pixels to match."""
LEAST_OVERLAP = 0.5
SAME_PICTURE = 0.9

Picture = NDArray[np.int16]


def picture_of(png: bytes) -> Picture:
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), dtype=np.int16)


def structure(items: Sequence[Item], wanted: Sequence[Item]) -> float:
    """An F1 score over items, paired by kind and text and weighted by their boxes' overlap."""
    left, total = list(items), 0.0
    for item in wanted:
        alike = [each for each in left if (each.kind, each.text) == (item.kind, item.text)]
        overlap, best = max(((_overlap(e.box, item.box), e) for e in alike), default=(0.0, item))
        if overlap >= LEAST_OVERLAP:
            left.remove(best)
            total += overlap
    return 2 * total / (len(items) + len(wanted))


def pixels(picture: Picture, wanted: Picture) -> float:
    """The fraction of pixels that match, ignoring those that are background in both pictures."""
    background = wanted[0, 0]
    return _agreement(picture, wanted, _differ(picture, background) | _differ(wanted, background))


def texts_change_alike(states: Sequence[list[Item]], wanted: Sequence[list[Item]]) -> bool:
    """Only changes are compared, so that one broken control fails one check."""

    def placed(item: Item) -> tuple[str, int]:
        overlaps = [_overlap(item.box, each.box) for each in wanted[0]]
        return item.text, overlaps.index(max(overlaps)) if any(overlaps) else -1

    def changes(each: Sequence[list[Item]]) -> list[object]:
        texts = (Counter(placed(item) for item in state if item.text) for state in each)
        return [(before - after, after - before) for before, after in pairwise(texts)]

    return changes(states) == changes(wanted)


def pictures_change_alike(pictures: Sequence[Picture], wanted: Sequence[Picture]) -> bool:
    for (before, after), (old, new) in zip(pairwise(pictures), pairwise(wanted), strict=True):
        if old.shape != new.shape:
            agreement = pixels(after, new)
        else:
            agreement = _agreement(after, new, _differ(before, after) | _differ(old, new))
        if agreement < SAME_PICTURE:
            return False
    return True


def _differ(one: Picture, other: Picture) -> Any:
    return np.abs(one - other).max(axis=-1) > SAME_COLOUR


def _agreement(picture: Picture, wanted: Picture, where: Any) -> float:
    return 1 - float((_differ(picture, wanted) & where).sum()) / max(1, int(where.sum()))


def _overlap(one: Sequence[float], other: Sequence[float]) -> float:
    """Intersection over union, with a pixel added to each side's length, as a line has no area."""
    sides = [
        max(0.0, min(one[n] + one[n + 2], other[n] + other[n + 2]) - max(one[n], other[n]) + 1)
        for n in (0, 1)
    ]
    areas = [(each[2] + 1) * (each[3] + 1) for each in (one, other)]
    return sides[0] * sides[1] / (sum(areas) - sides[0] * sides[1])
