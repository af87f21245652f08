"""One of two trainer ranks, as a process: RANK MEETING_PORT LISTENER FOLDER..."""

import pickle
import socket
import sys
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace

from rollouts.config.schema import TrainConfig
from rollouts.trainer.ranks import Ranks, join, local_shard
from rollouts.trainer.shares import own_share, shares_of
from rollouts.trainer.trainer import Trainer
from rollouts.types.examples import Example

CONFIG = TrainConfig(
    learning_rate=1e-3, micro_batch_tokens=26, max_grad_norm=0.05, ratio_min=0, ratio_max=1e9
)


def steps(trainer, folder, name):
    """Batches of three trees and of one, so that a rank has none of its own in a pass."""
    batch = pickle.loads((folder / "batch").read_bytes())
    huge = Example(token_ids=[2, 3], targets=[1], logprobs=[-5.5], advantage=float("inf"))
    batches = (batch, [*batch, huge], batch[:1])
    metrics = [trainer.update(own_share(each, *trainer._ranks), 40) for each in batches]
    trainer.move_to(torch.device("cpu"))
    metrics.append(trainer.sft_step(batch))
    trainer.snapshot().write(folder / name, folder / name)
    (folder / name / "metrics.json").write_bytes(msgspec.json.encode(metrics))


def other_algorithms(folder, *ranks):
    """Returns the metrics of two updates, with and without an adapter."""
    batch, found = pickle.loads((folder / "batch").read_bytes()), []
    batch = [replace(e, trajectory=n) for e, n in zip(batch, (0, 1, 1, 2, 3), strict=True)]
    for lora_rank in (None, 4):
        settings = {"loss": "gspo", "minibatches": 2, "kl_weight": 5.0, "entropy_weight": 0.1}
        config = replace(CONFIG, **settings, weight_decay=1.0, lora_rank=lora_rank)
        trainer = resumed(folder, "start", config, *ranks)
        share = shares_of(batch, [1] * 5, trainer._ranks.size, 2)[trainer._ranks.own]
        found += [trainer.update(share, 40) for _ in range(2)]
        if lora_rank:
            trainer.snapshot().write(saved := folder / f"adapter{len(ranks)}", saved)
            trainer._ranks.gather(None)  # until both have written
            trainer = Trainer(
                saved, config, 1.0, torch.device("cpu"), *ranks, first=folder / "start"
            )
            trainer.load_optimizer(saved)
            found.append(trainer.update(share, 40))
    return [[each.loss, each.grad_norm, each.entropy, each.reference_kl] for each in found]


def resumed(folder, name, config, *ranks):
    trainer = Trainer(folder / name, config, 1.0, torch.device("cpu"), *ranks)
    if name != "start":
        trainer.load_optimizer(folder / name)
    return trainer


if __name__ == "__main__":
    rank, port, listener = map(int, sys.argv[1:4])
    ranks = Ranks(rank, 2)
    join(ranks, "127.0.0.1", ("127.0.0.1", port), None if rank else socket.socket(fileno=listener))
    for folder in map(Path, sys.argv[4:]):
        trainer = resumed(folder, "start", CONFIG, ranks)
        parameters = list(trainer._model.parameters())
        held = sum(local_shard(each).numel() for each in parameters)
        assert held < 0.55 * sum(each.numel() for each in parameters)
        steps(trainer, folder, "two")
        recomputing = replace(CONFIG, activation_checkpointing=True)
        steps(resumed(folder, "one", recomputing, ranks), folder, "one-two")
    figures = other_algorithms(first := Path(sys.argv[4]), ranks)
    (first / f"algorithms{rank}").write_bytes(pickle.dumps(figures))
    torch.distributed.destroy_process_group()
