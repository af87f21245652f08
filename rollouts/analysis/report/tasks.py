"""Finds the tasks that are never or always solved, and chooses groups to show side by side."""

from dataclasses import dataclass, field
from random import Random

from rollouts.analysis.report.protocol import Trace
from rollouts.base.terminal import printable

LISTED_TASKS = 20
MIN_TRIES = 2
SHOWN_GROUPS = 5
SHOWN_MEMBERS = 16


@dataclass(slots=True)
class _Group:
    members: list[int] = field(default_factory=list)
    lowest: float = float("inf")
    highest: float = float("-inf")


class TaskCounts:
    """Of training trajectories that have a reward."""

    def __init__(self, pass_reward: float) -> None:
        self._pass_reward = pass_reward
        self._tasks: dict[tuple[str, str], tuple[int, int]] = {}
        self._groups: dict[str, _Group] = {}

    def add(self, trace: Trace) -> None:
        if trace.reward is None or trace.is_eval:
            return
        tries, passes = self._tasks.get((trace.source, trace.task), (0, 0))
        passes += trace.reward >= self._pass_reward
        self._tasks[trace.source, trace.task] = tries + 1, passes
        group = self._groups.setdefault(trace.group, _Group())
        group.members.append(trace.number)
        group.lowest = min(group.lowest, trace.reward)
        group.highest = max(group.highest, trace.reward)

    def solved(self) -> dict[str, object]:
        """The tasks that were tried most often come first."""
        tried = [(*key, *counts) for key, counts in self._tasks.items() if counts[0] >= MIN_TRIES]
        tried.sort(key=lambda each: (-each[2], each))
        kinds = {
            "never": [each for each in tried if not each[3]],
            "always": [each for each in tried if each[3] == each[2]],
        }
        return {"tasks": len(tried), "pass_reward": self._pass_reward} | {
            kind: {
                "count": len(own),
                "listed": [[*map(printable, each[:2]), each[2]] for each in own[:LISTED_TASKS]],
            }
            for kind, own in kinds.items()
        }

    def choose_groups(self, named: set[int]) -> list[list[int]]:
        """Those with a named member, and a few others, with a signal where there are such."""
        groups = [each for each in self._groups.values() if len(each.members) > 1]
        Random(0).shuffle(groups)
        groups.sort(key=lambda each: each.lowest == each.highest)
        asked = [each for each in groups if named.intersection(each.members)]
        others = [each for each in groups[:SHOWN_GROUPS] if each not in asked]
        return [sorted(each.members)[:SHOWN_MEMBERS] for each in asked + others]
