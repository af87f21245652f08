"""The best trajectories of a stored run, as text, so that another model can learn from them."""

from collections import defaultdict
from collections.abc import Iterator
from math import ceil
from pathlib import Path

from rollouts.base.errors import InputError
from rollouts.config.sources.files import AgentSource, HarborSource
from rollouts.config.sources.gyms import OpenEnvSource
from rollouts.store.batch import segment_examples
from rollouts.store.reader import read_run
from rollouts.store.run_dir import RunDir
from rollouts.store.trajectories import read_trajectories
from rollouts.trainer.cold_start.demonstrations import Demonstration
from rollouts.types.synthesized import ASSIGNMENT_TYPES
from rollouts.types.tasks import Exchange
from rollouts.types.trajectory import Trajectory


def best_trajectories(folder: Path, share: float) -> list[Demonstration]:
    """Returns the top `share` of each source's trajectories, by reward.

    Where few succeed, the share would be filled with failures, so a trajectory with its source's
    worst reward is taken only if all rewards are equal. Evaluation sources are left out.
    """
    with read_run(RunDir(folder)) as view:
        config = view.config()
    prefaces = {each.name: config.preface(each) for each in config.tasks if not each.eval}

    def finished() -> Iterator[Trajectory]:
        rows = read_trajectories(folder)
        return (each for each in rows if each.reward is not None and each.source in prefaces)

    by_source = defaultdict(list)
    for each in finished():
        by_source[each.source].append((each.reward, each.trajectory_id))
    chosen = set()
    for rows in by_source.values():
        worst, best = min(rows)[0], max(rows)[0]
        good = [row for row in rows if row[0] != worst or worst == best]
        chosen |= {name for _, name in sorted(good, reverse=True)[: ceil(share * len(rows))]}
    if not chosen:
        raise InputError(f"{folder}: has no trajectory that has finished, outside evaluation.")
    agents = {
        each.name
        for each in config.tasks
        if isinstance(each, AgentSource | HarborSource | OpenEnvSource)
    }
    demonstrations = []
    for each in (each for each in finished() if each.trajectory_id in chosen):
        origin, exchanges = f"{folder}, {each.trajectory_id}", _exchanges(each)
        roles = [message["role"] for message in each.preamble or ()]
        has_tools = each.harness or each.task.get("type") in ASSIGNMENT_TYPES
        if has_tools or each.source in agents or roles not in ([], ["system"]):
            segments = segment_examples(each)
            demonstrations.append(Demonstration(origin, exchanges, segments=segments))
        else:
            system = each.preamble[0]["content"] if each.preamble else None
            demonstrations.append(Demonstration(origin, exchanges, system, prefaces[each.source]))
    return demonstrations


def _exchanges(trajectory: Trajectory) -> list[Exchange]:
    texts = [message["content"] for message in trajectory.messages]
    return list(map(Exchange, texts[::2], texts[1::2]))
