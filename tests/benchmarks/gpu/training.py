"""The trainer on default settings, with the share of the GPU that it has beside an engine."""

from statistics import fmean, median

import torch

from rollouts.config.schema import Config
from rollouts.inference.embedded.engine import EmbeddedEngine
from rollouts.models.loading import chosen_dtype, load_model
from rollouts.models.memory_plan import DeviceUsers
from rollouts.models.sizes import plan_for
from rollouts.trainer.trainer import Trainer
from rollouts.types.examples import Example
from tests.benchmarks.engine import CHANCE, contexts, request
from tests.benchmarks.gpu.rig import forward_flops

BOTH = DeviceUsers(engines=1, ranks=1)


def new_trainer(rig, folder):
    plan = plan_for(folder, Config(), rig.device, BOTH)
    trainer = Trainer(folder, Config().train, 1.0, rig.device, plan=plan)
    print(plan, *trainer.notices, sep="\n", flush=True)
    trainer.notices.clear()
    return trainer


def example(prompt, reply, logprobs):
    return Example(
        token_ids=[*prompt, *reply],
        targets=[*range(len(prompt), len(prompt) + len(reply))],
        logprobs=[*logprobs],
        advantage=CHANCE.uniform(-1, 1),
    )


def sampled(engine, prompts, tokens):
    for stream, prompt in enumerate(prompts):
        engine.accept(request(str(stream), prompt, tokens, seed=stream))
    replies = []
    while engine.busy:
        replies += engine.step()
    return [example(prompts[int(e.stream)], e.token_ids, e.logprobs) for e in replies]


def peak_gb(rig):
    return torch.cuda.max_memory_allocated() / 1e9 if rig.device.type == "cuda" else 0


def trainer(rig):
    folder, _ = rig.model("1.7B"), rig.limits  # before the memory is taken
    engine = EmbeddedEngine(folder, Config(), rig.device, BOTH)
    ours = new_trainer(rig, folder)
    gap(rig, engine, ours)
    update(rig, ours)


def update(rig, trainer):
    peak, folder, size = rig.limits[1], rig.model("1.7B"), rig.scaled(2048)
    batches = [
        [
            example(e, reply, [-12.0] * size)
            for e in contexts(8, size)
            for reply in contexts(4, size)
        ]
        for _ in range(6)
    ]

    def work():
        assert not trainer.update(batches.pop(), 32 * size).skipped

    seconds = median([rig.seconds(work) for _ in range(5)][1:])
    pairs = size * size * (1 / 2 + 4 * 3 / 2)
    flops = 8 * 3 * forward_flops(folder, 5 * size, pairs, 4 * size)
    print(
        f"an update of 8 x 4, {size:,} + {size:,} tokens: {seconds:.2f} s, "
        f"{flops / seconds / peak:.0%} of the peak, in {peak_gb(rig):.1f} GB with the engine's",
        *trainer.notices,
        flush=True,
    )
    rig.profile(work)


def gap(rig, engine, trainer):
    """Ours is from engine to trainer. Plain is transformers' decoding against its own pass."""
    folder, length, count = rig.model("1.7B"), rig.scaled(1024), rig.scaled(128)
    batch = sampled(engine, contexts(8, length), count)
    plain = load_model(folder, rig.device, chosen_dtype("auto", rig.device))
    ids = torch.tensor([each.token_ids for each in batch], device=rig.device)
    with torch.inference_mode():
        whole = plain(ids[:, :-1], use_cache=False, logits_to_keep=count).logits
        outputs = [plain(ids[:, :length], logits_to_keep=1)]
        for place in range(length, length + count - 1):
            outputs.append(plain(ids[:, place, None], cache=outputs[-1].cache))
        one, other = (
            each.float().log_softmax(-1).gather(2, ids[:, length:, None])
            for each in (whole, torch.cat([each.logits for each in outputs], 1))
        )
    theirs = (one - other).abs().flatten().tolist()
    del plain, outputs, whole
    ours = trainer.update(batch, 8 * count).logprob_gap
    print(
        f"the gap, mean and largest: ours {ours.mean:.2e} and {ours.largest:.2e}; "
        f"plain {fmean(theirs):.2e} and {max(theirs):.2e}"
    )


def long(rig):
    """One trajectory, of which the last 2,048 tokens are sampled, in a model that reads 128k."""
    folder, length = rig.model("1.7B, 128k"), rig.scaled(131_072)
    engine, batch = EmbeddedEngine(folder, Config(), rig.device, BOTH), []
    prompts = contexts(1, length - length // 64)
    sample_s = rig.seconds(lambda: batch.extend(sampled(engine, prompts, length // 64)))
    engine.pause(free_memory=True)
    if rig.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    trainer, steps = new_trainer(rig, folder), []
    trainer.update([example([5], [6], [0.0])], 1)  # its gradient is 0, but Adam takes its memory
    train_s = rig.seconds(lambda: steps.append(trainer.update(batch, length)))
    assert not steps[0].skipped
    print(
        f"{len(batch[0].token_ids):,} tokens: sampled in {sample_s:.1f} s, and trained in "
        f"{train_s:.1f} s and {peak_gb(rig):.1f} GB; the gap is {steps[0].logprob_gap.mean:.1e}",
        *trainer.notices,
    )
