"""What a resumed run does about rewards whose code has changed since it stopped."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from rollouts.config.code_versions import reward_code
from rollouts.config.schema import Config
from rollouts.config.sources.files import PromptSource
from rollouts.rewards.functions import RewardFunctions
from rollouts.rewards.stored import finished, rewards_of
from rollouts.scheduler.core import Scheduler
from rollouts.scheduler.work import Group
from rollouts.store.records import Reward, RewardSetup
from rollouts.store.tables import View
from rollouts.types.tasks import EnvError


class RewardChanges(NamedTuple):
    rewards: RewardSetup
    sources: tuple[int, ...] = ()
    regraded: Mapping[int, Reward] = {}
    notices: tuple[str, ...] = ()


async def reward_changes(
    view: View,
    config: Config,
    scheduler: Scheduler,
    rewards: RewardSetup,
    texts: Mapping[str, bytes],
) -> RewardChanges:
    """Grades the held trajectories again, where only reward functions have changed.

    A run that stored no checksums is taken to have had today's files.
    """
    before = view.rewards().code or [reward_code(each, texts) for each in view.config().tasks]
    sources, regraded, notices = [], dict[int, Reward](), []
    for number, (now, then) in enumerate(zip(rewards.code, before, strict=True)):
        if now == then:
            continue
        source, count = config.tasks[number], len(regraded)
        groups = [e for e in scheduler.groups() if e.source == number and not e.is_judged]
        if isinstance(source, PromptSource) and now.others == then.others:
            regraded |= await _regraded(
                view, groups, source, RewardFunctions(source, config.env, texts)
            )
        apart = sum(
            e.running
            for e in groups
            if e.frozen is not None or any(m.id not in regraded for m in e.held)
        )
        sources.append(number)
        notices.append(
            f"the reward of {source.name} has changed ({', '.join(now.changes_since(then))}): "
            f"{len(regraded) - count:,} finished trajectories are graded again, and {apart:,} "
            "whose siblings cannot be will be compared with the new reward's running mean. Those "
            "that already have an advantage keep it"
        )
    return RewardChanges(rewards, tuple(sources), regraded, tuple(notices))


async def _regraded(
    view: View, groups: Sequence[Group], source: PromptSource, functions: RewardFunctions
) -> dict[int, Reward]:
    """New rewards for the held members of each group in which all of them get one."""
    regraded: dict[int, Reward] = {}
    try:
        for held in ([each.id for each in group.held] for group in groups):
            with suppress(EnvError):
                if members := finished(map(view.pieces, held)):
                    given = await rewards_of(members, source, functions)
                    if None not in given:
                        regraded |= dict(zip(held, filter(None, given), strict=True))
    finally:
        await functions.close()
    return regraded
