"""A trainer in plain PyTorch. Stop it in any way, and start it again: the run goes on.

python examples/own_trainer/train.py examples/guess/run.toml runs/own [KEY=VALUE]...
"""

import sys

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rollouts.live import LiveRun

config, run_dir, *overrides = sys.argv[1:]

with LiveRun(config, run_dir, overrides=overrides) as run:
    model = AutoModelForCausalLM.from_pretrained(run.checkpoint.weights, dtype=torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9)
    parameters = dict(model.named_parameters())
    if run.checkpoint.version:
        for name, momentum in load_file(run.checkpoint.state / "momentum.safetensors").items():
            optimizer.state[parameters[name]]["momentum_buffer"] = momentum

    for batch in run.batches():
        for each, part in ((e, part) for e in batch.trajectories for part in e.segments()):
            if not (places := [at for at, counts in enumerate(each.loss_mask[part]) if counts]):
                continue
            ids, targets = torch.tensor(each.token_ids[part]), torch.tensor(places)
            logits = model(ids[None], logits_to_keep=targets - 1).logits[0]  # at temperature 1
            new = -torch.nn.functional.cross_entropy(logits, ids[targets], reduction="none")
            ratio = (new - torch.tensor([each.logprobs[part.start + at] for at in places])).exp()
            gate = (ratio >= 0.5) & (ratio <= 2)
            (-(gate * ratio * each.advantage).sum() / batch.sampled_tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        with run.publishing() as new_version:
            model.save_pretrained(new_version.weights)
            state = {name: optimizer.state[e]["momentum_buffer"] for name, e in parameters.items()}
            save_file(state, new_version.state / "momentum.safetensors")
