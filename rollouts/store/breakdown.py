"""What the finished trajectories of one source, or of one `data_source` in it, were like."""

from collections.abc import Iterable, Mapping

from msgspec import Struct


class Breakdown(Struct, omit_defaults=True):
    """Counts and sums, so that breakdowns add up."""

    finished: int = 0
    tokens: int = 0
    turns: int = 0
    stop_reasons: dict[str, int] = {}
    rewarded: int = 0
    reward: float = 0.0
    parts: dict[str, tuple[int, float]] = {}
    """The count and the sum of each part of the reward."""
    groups: int = 0
    flat_groups: int = 0
    """Those whose baseline set had no signal."""

    def add(self, other: "Breakdown") -> None:
        for name in ("finished", "tokens", "turns", "rewarded", "reward", "groups", "flat_groups"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name, count in other.stop_reasons.items():
            self.stop_reasons[name] = self.stop_reasons.get(name, 0) + count
        for name, (count, total) in other.parts.items():
            before = self.parts.get(name, (0, 0.0))
            self.parts[name] = before[0] + count, before[1] + total

    def means(self) -> dict[str, float]:
        """Each figure that has something to be a mean of."""
        ended = sum(self.stop_reasons.values())
        ratios = {
            "reward": (self.reward, self.rewarded),
            "length": (self.tokens, self.finished),
            "turns": (self.turns, self.finished),
            "no_signal": (self.flat_groups, self.groups),
            **{f"stop/{name}": (count, ended) for name, count in self.stop_reasons.items()},
            **{f"part/{name}": (total, count) for name, (count, total) in self.parts.items()},
        }
        return {name: total / count for name, (total, count) in ratios.items() if count}


def added_up(periods: Iterable[Mapping[str, Breakdown]]) -> dict[str, Breakdown]:
    totals: dict[str, Breakdown] = {}
    for period in periods:
        for name, each in period.items():
            totals.setdefault(name, Breakdown()).add(each)
    return dict(sorted(totals.items()))
