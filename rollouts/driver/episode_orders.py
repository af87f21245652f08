"""Builds the `StartEpisode` that starts a trajectory, or continues it from its stored pieces."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from rollouts.agent.orders import StartEpisode
from rollouts.base.seeds import derive_seed
from rollouts.config.schema import Config, HarnessConfig
from rollouts.scheduler.work import Group, LiveTrajectory
from rollouts.store.records import GroupRecord
from rollouts.store.tables import View
from rollouts.tasks.rows import Bundle, bundle_of


def start_orders(
    view: View, config: Config, bundles: Path, trajectories: Iterable[tuple[LiveTrajectory, Group]]
) -> Iterator[StartEpisode]:
    harnesses = {each.name: each for each in (HarnessConfig(), *config.harnesses)}

    @cache
    def group_and_bundle(number: int) -> tuple[GroupRecord, Bundle]:
        group = view.group(number)
        return group, bundle_of(config.tasks[group.source], group.task, bundles)

    for each, scheduled in trajectories:
        (group, bundle), pieces = group_and_bundle(each.group), view.pieces(each.id)
        is_eval = config.tasks[group.source].eval
        yield StartEpisode(
            trajectory=each.id,
            attempt=each.attempt,
            is_last_attempt=each.attempt > config.env.retries,
            has_group_reward=scheduled.is_judged,
            engine=each.engine,
            rank=each.rank,
            source=group.source,
            task=group.task,
            env_seed=group.env_seed,
            sampling_seed=derive_seed(config.seed, each.id, each.attempt),
            temperature=config.eval.temperature if is_eval else None,
            top_p=config.eval.top_p if is_eval else None,
            harness=harnesses[group.harness],
            bundle=bundle.data,
            is_bundle_kept=bundle.is_kept,
            preface=config.preface(config.tasks[group.source]),
            pieces=pieces,
            env_snapshot=view.env_snapshot(each.id) if pieces else None,
            workspace=view.workspace(each.id) if pieces else (),
        )
