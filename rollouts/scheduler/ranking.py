"""Rankings, which decide what samples first when an engine has no room for every trajectory."""

from collections.abc import Callable

from msgspec import Struct

from rollouts.scheduler.commands import Rank


class Standing(Struct, frozen=True, kw_only=True):
    """What a ranking knows of a running trajectory.

    Nothing here counts down with the version, so a rank holds until one of these facts changes,
    and an update need not visit the trajectories that have stood still.
    """

    group: int
    """How many groups started before its own."""
    place: int
    """The trajectory's index within its group, from 0."""
    source: int
    task: str
    carried_from: int | None
    """The version of the first update that began while it ran. None for fresh work."""
    overdue_at: int | None
    """The version whose update finds its group overdue. None until the group has a token."""
    split: bool
    """Whether it is a straggler: its finished siblings have been released without it."""
    running_in_group: int
    """How many members of its group are running, including itself."""
    sampled_tokens: int
    context_tokens: int
    longest_sibling_tokens: int | None
    """How many tokens its longest finished sibling sampled."""


Ranking = Callable[[Standing], Rank]


def by_admission(standing: Standing) -> Rank:
    """The oldest group first. Carried work is therefore ahead of fresh work."""
    return (standing.group,)
