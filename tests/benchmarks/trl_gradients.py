"""Our advantages and gradients against those of TRL's `GRPOTrainer`, on one batch that it sampled.

    python -m tests.benchmarks.trl_gradients

It needs `pip install trl`. The model is tiny and random. The sampler's log-probabilities get noise,
so that some ratios are clipped, and the reference model is another random one.
"""

from itertools import islice

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rollouts.base.scratch import scratch_folder
from rollouts.config.schema import TrainConfig
from rollouts.models.loading import HOST
from rollouts.scheduler.advantages import ESTIMATORS
from rollouts.trainer.trainer import Trainer
from rollouts.types.examples import Example
from tests import tiny

GROUP, GROUPS = 4, 3
GSPO = {"importance_sampling_level": "sequence", "epsilon": 0.05, "epsilon_high": 0.05}
CASES = {
    "GRPO": ({"loss_type": "grpo"}, {"loss": "clip", "loss_mean": "sequence"}),
    "GRPO with a KL term": (
        {"loss_type": "grpo", "beta": 0.5},
        {"loss": "clip", "loss_mean": "sequence", "kl_weight": 0.5},
    ),
    "DAPO": ({"loss_type": "dapo", "epsilon_high": 0.28}, {"loss": "clip", "ratio_max": 1.28}),
    "DAPO with an entropy bonus": (
        {"loss_type": "dapo", "entropy_coef": 0.5},
        {"loss": "clip", "entropy_weight": 0.5},
    ),
    "Dr. GRPO's advantage": (
        {"loss_type": "dapo", "scale_rewards": "none"},
        {"loss": "clip", "advantage": "dr_grpo"},
    ),
    "GSPO": ({"loss_type": "grpo", **GSPO}, {"loss": "gspo", "ratio_min": 0.95, "ratio_max": 1.05}),
    "CISPO": ({"loss_type": "cispo", "epsilon_high": 1.2}, {"loss": "cispo", "ratio_max": 1.2}),
}


def flat(parameters):
    return torch.cat([each.grad.flatten() for each in parameters])


def compare(folder, theirs, ours):
    rewards = []

    def reward(completion_ids, **_):
        rewards.extend(sum(each) % 7 / 7 for each in completion_ids)
        return rewards

    settings = GRPOConfig(
        folder / "trl",
        **{"num_generations": GROUP, "per_device_train_batch_size": GROUP * GROUPS},
        **{"max_completion_length": 150, "temperature": 0.7, "use_cpu": True, "bf16": False},
        **{"gradient_checkpointing": False, "report_to": "none", **theirs},
    )
    rows = [{"prompt": f"Task {n}."} for n in range(GROUPS) for _ in range(GROUP)]
    trl = GRPOTrainer(str(folder / "v1"), reward, settings, Dataset.from_list(rows))
    trl.model.train()
    trl.current_gradient_accumulation_steps = 1
    inputs = trl._generate_and_score_completions(rows)
    shape, models = inputs["completion_ids"].shape, [tiny.load(folder / e) for e in ("v1", "v0")]
    old, reference, batch = torch.zeros(shape), torch.zeros(shape), []
    config = TrainConfig(**{"advantage": "grpo", "max_grad_norm": 1e9, **ours})
    for n, (prompt, reply) in enumerate(
        zip(inputs["prompt_ids"], inputs["completion_ids"], strict=True)
    ):
        count = int(inputs["completion_mask"][n].sum())
        ids = [*prompt.tolist(), *islice(reply.tolist(), count)]
        with torch.no_grad():
            old[n, :count], reference[n, :count] = (
                tiny.plain_logprobs(each, ids, 0.7)[-count:] for each in models
            )
        old[n] += 0.2 * torch.randn(shape[1]) + 0.1 * torch.randn(())
        others = [rewards[e] for e in range(len(rows)) if e // GROUP == n // GROUP and e != n]
        batch.append(
            Example(
                token_ids=ids,
                targets=range(len(prompt), len(ids)),
                logprobs=old[n, :count].tolist(),
                advantage=ESTIMATORS[config.advantage](rewards[n], others),
            )
        )
    inputs |= {"old_per_token_logps": old, "ref_per_token_logps": reference}
    trl.compute_loss(trl.model, inputs).backward()
    trainer, found = Trainer(folder / "v1", config, 0.7, HOST, first=folder / "v0"), []
    trainer._optimizer.register_step_pre_hook(lambda *_: found.append(flat(trainer._trained())))
    metrics = trainer.update(batch, sum(len(each.targets) for each in batch))
    expected = flat(trl.model.parameters())
    advantages = torch.tensor([each.advantage for each in batch])
    return (
        (advantages - inputs["advantages"]).abs().max(),
        (found[0] - expected).norm() / expected.norm(),
        metrics.gated_tokens / metrics.loss_tokens,
    )


if __name__ == "__main__":
    with scratch_folder() as scratch:
        for seed in (0, 1):
            tiny.save_model(scratch / f"v{seed}", seed=seed)
        for name, case in CASES.items():
            gap, error, gated = compare(scratch, *case)
            print(f"{name}: advantages within {gap:.0e}, gradient {error:.0e}; {gated:.0%} clipped")
