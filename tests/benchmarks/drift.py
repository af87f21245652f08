"""How far sampling from old KV is from sampling from fresh KV, by its age.

    python -m tests.benchmarks.drift DIR [--trajectories 48]

The run must have kept all its checkpoints. Its last version reads the last turn of its longest
trajectories, after a context whose KV an older version computed. That is the worst case: in a run,
only a context's first turn is as old as its age. For scale, it also compares the older version's
own distribution, which a token of that age was sampled from, and that of the last in bfloat16.
"""

import argparse
from pathlib import Path
from statistics import fmean

import torch

from rollouts.models.loading import best_device, load_model
from rollouts.runs import read_trajectories


def last_turn(trajectory):
    """The tokens whose KV is kept, and those that are read after them."""
    places = [place for place, version in enumerate(trajectory.versions) if version is not None]
    first = max(place for place in places if place - 1 not in places)
    tokens = torch.tensor([trajectory.token_ids[: places[-1]]], device=best_device())
    return tokens[:, : first - 1], tokens[:, first - 1 :]


@torch.inference_mode()
def distributions(reader, samplers, turns):
    found = [[] for _ in samplers]
    for context, turn in turns:
        cache = reader(context, logits_to_keep=1).cache
        for own, sampler in zip(found, samplers, strict=True):
            own.append(sampler(turn, cache=cache).logits[0].double().log_softmax(-1))
            cache.crop(-turn.shape[1])
    return list(map(torch.cat, found))


def distance(sampled, fresh):
    divergence = (sampled.exp() * (sampled - fresh)).sum(-1)
    return f"KL {divergence.mean():.1e}, at most {divergence.max():.1e}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--trajectories", type=int, default=48)
    arguments = parser.parse_args()
    checkpoints = arguments.run_dir / "checkpoints"
    last = max(int(each.name[1:]) for each in checkpoints.glob("v*"))
    groups = {e.group_id: e for e in read_trajectories(arguments.run_dir) if e.turns}
    longest = sorted(groups.values(), key=lambda each: -len(each.token_ids))
    turns = list(map(last_turn, longest[: arguments.trajectories]))

    def load(version, dtype=torch.float32):
        return load_model(checkpoints / f"v{version}", best_device(), dtype)

    newest, rounded = load(last), load(last, torch.bfloat16)
    [fresh] = distributions(newest, [newest], turns)
    print(f"{len(fresh)} tokens, after {fmean(each.shape[1] for each, _ in turns):.0f} of context")
    print(f"bfloat16: {distance(*distributions(rounded, [rounded], turns), fresh)}")
    for age in (each for each in (1, 2, 3, 4, 8, 16, 32) if each <= last):
        old = load(last - age)
        kept, own = (distance(e, fresh) for e in distributions(old, [newest, old], turns))
        print(f"age {age}: old KV {kept}; old weights {own}", flush=True)


if __name__ == "__main__":
    main()
