"""Each loss, mean and optimizer setting, against a plain version on separate sequences."""

from copy import deepcopy

import pytest
import torch
from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.trainer.schedule import learning_rate
from rollouts.trainer.shares import shares_of
from rollouts.trainer.trainer import Trainer
from rollouts.trainer.user_loss import load_loss
from rollouts.types.examples import AgeCounts, BatchFacts
from tests import tiny
from tests.trainer.test_trainer import DEVICE, exact, examples

TEMPERATURE, TOKENS, TRAJECTORIES = 0.7, 40, 6
OWN_LOSS = """
def loss(logprobs, sampled, advantages, ages):
    return -(logprobs - sampled).sum().exp() * advantages * 0.5**ages
"""


def clip(ratio, advantage, low, high):
    return -torch.min(ratio * advantage, ratio.clamp(low, high) * advantage)


FORMULAS = {
    "masked": lambda new, old, a, _: -(r := (new - old).exp()) * a * ((r >= 0.9) & (r <= 1.1)),
    "clip": lambda new, old, a, _: clip((new - old).exp(), a, 0.9, 1.1),
    "gspo": lambda new, old, a, _: clip((new - old).mean().exp().expand(len(new)), a, 0.9, 1.1),
    "cispo": lambda new, old, a, _: -(new - old).exp().clamp(0.9, 1.1).detach() * a * new,
    "own": lambda new, old, a, ages: -(new - old).sum().exp() * a * 0.5**ages,
}


def stale_batch(model):
    """Its second and third examples are segments of one trajectory. Some ratios are far from 1."""
    noise, batch = torch.Generator().manual_seed(0), examples(model, TEMPERATURE)
    return [
        replace(
            each,
            logprobs=(
                torch.tensor(each.logprobs)
                + drift
                + 0.1 * torch.randn(len(each.targets), generator=noise)
            ).tolist(),
            ages=[*range(len(each.targets))][::-1],
            trajectory=trajectory,
            advantage=batch[1].advantage if trajectory == 1 else each.advantage,
        )
        for each, trajectory, drift in zip(
            batch, [0, 1, 1, 2, 4], [-0.3, 0, 0, 0, 0.3], strict=True
        )
    ]


def plain_loss(model, first, batch, formula, by_sequence, kl_weight=0.0, entropy_weight=0.0):
    total = 0
    for trajectory in {each.trajectory for each in batch}:
        own, columns = [each for each in batch if each.trajectory == trajectory], []
        for each in own:
            logits = model(torch.tensor([each.token_ids])).logits[0] / TEMPERATURE
            entropy = torch.distributions.Categorical(logits=logits).entropy().roll(1)
            new, reference = (
                tiny.plain_logprobs(e, each.token_ids, TEMPERATURE) for e in (model, first)
            )
            picked = [column[each.targets] for column in (new, reference.detach(), entropy)]
            columns.append([*picked, torch.tensor(each.logprobs), torch.tensor(each.ages)])
        new, reference, entropy, old, ages = map(torch.cat, zip(*columns, strict=True))
        kl = ((reference - new).exp() - (reference - new) - 1) * (new - old).exp()
        losses = (
            formula(new, old, own[0].advantage, ages) + kl_weight * kl - entropy_weight * entropy
        )
        total += losses.mean() / TRAJECTORIES if by_sequence else losses.sum() / TOKENS
    return total


def gradient_of(trainer, batch):
    found = []
    trainer._optimizer.register_step_pre_hook(
        lambda *_: found.extend(each.grad.cpu().flatten() for each in trainer._trained())
    )
    metrics = trainer.update(batch, TOKENS, BatchFacts(TRAJECTORIES))
    return torch.cat(found), metrics


def flat_gradient(loss, model):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])


def loss_settings(name, folder):
    (folder / "own.py").write_text(OWN_LOSS)
    bounds = {"loss": name, "ratio_min": 0.9, "ratio_max": 1.1}
    return {"loss": f"{folder}/own.py:loss"} if name == "own" else bounds


@pytest.mark.parametrize(
    ("mean", "micro_batch_tokens"), [("token", 1), ("sequence", 24), ("token", 512)]
)
@pytest.mark.parametrize("name", FORMULAS)
def test_a_loss_has_its_formula_s_gradient_however_the_batch_is_cut(
    model, tmp_path, name, mean, micro_batch_tokens
):
    plain = tiny.load(model)
    batch = stale_batch(plain)
    expected = flat_gradient(
        plain_loss(plain, plain, batch, FORMULAS[name], mean == "sequence"), plain
    )
    config = exact(
        **loss_settings(name, tmp_path),
        loss_mean=mean,
        micro_batch_tokens=micro_batch_tokens,
        max_grad_norm=1e9,
    )
    found, metrics = gradient_of(Trainer(model, config, TEMPERATURE, DEVICE), batch)
    assert (found - expected).norm() < 1e-3 * expected.norm()
    assert name == "own" or 0 < metrics.gated_tokens < metrics.loss_tokens


@pytest.mark.parametrize("family", ["llama", "granite"])
@pytest.mark.parametrize("name", ["clip", "gspo"])
def test_the_kl_is_toward_version_0_and_the_bonus_is_for_the_whole_distribution_s_entropy(
    family, name, tmp_path
):
    scaled = {"logits_scaling": 3.0} if family == "granite" else {}
    first, later = (tiny.save_model(tmp_path / str(n), family, seed=n, **scaled) for n in (0, 1))
    plain, weights = tiny.load(later), {"kl_weight": 0.3, "entropy_weight": 2.0}
    batch = stale_batch(plain)
    loss = plain_loss(plain, tiny.load(first), batch, FORMULAS[name], name == "gspo", **weights)
    config = exact(**loss_settings(name, tmp_path), **weights, max_grad_norm=1e9)
    found, metrics = gradient_of(Trainer(later, config, TEMPERATURE, DEVICE, first=first), batch)
    expected = flat_gradient(loss, plain)
    assert (found - expected).norm() < 1e-3 * expected.norm()
    assert metrics.loss == pytest.approx(loss.item(), rel=1e-3)
    for figure, term in ((metrics.entropy, (0, -1)), (metrics.reference_kl, (1, 0))):
        alone = plain_loss(plain, tiny.load(first), batch, lambda *_: 0, False, *term).item()
        assert figure == pytest.approx(alone * TOKENS / metrics.loss_tokens, rel=1e-3)


def test_gated_tokens_are_counted_by_their_age(model):
    [one] = examples(tiny.load(model))[:1]
    stale = replace(one, logprobs=[one.logprobs[0] - 3, *one.logprobs[1:]], ages=[40, 1, 1])
    metrics = Trainer(model, exact(), 1.0, DEVICE).update([stale], TOKENS)
    assert metrics.by_age == (AgeCounts(1, 2, 0), AgeCounts(16, 1, 1))
    assert metrics.sampler_kl == pytest.approx((torch.e**3 - 4) / 3, rel=1e-3)
    assert metrics.logprob_gap is None


def test_minibatches_are_steps_of_adamw_at_the_scheduled_rate(model):
    plain = tiny.load(model)
    start, batch = deepcopy(plain), stale_batch(plain)
    groups = [
        {
            "params": [e for e in plain.parameters() if (e.ndim > 1) == decays],
            "weight_decay": 5.0 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.005)
    for part in (batch[:3], batch[3:]):
        (2 * plain_loss(plain, plain, part, FORMULAS["cispo"], False)).backward()
        optimizer.step()
        optimizer.zero_grad()
    config = exact(
        learning_rate=0.01, warmup_updates=4, weight_decay=5.0, minibatches=2, max_grad_norm=1e9
    )
    trainer = Trainer(
        model, replace(config, loss="cispo", ratio_min=0.9, ratio_max=1.1), TEMPERATURE, DEVICE
    )
    assert trainer.update(batch, TOKENS, BatchFacts(6, 2, 10)).learning_rate == 0.005
    before, ours, theirs = (
        torch.nn.utils.parameters_to_vector(each.parameters()).cpu()
        for each in (start, trainer._model, plain)
    )
    assert (ours - theirs).norm() < 0.02 * (theirs - before).norm()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.854, 0.5, 0.146]),
    ],
)
def test_the_rate_rises_over_the_warm_up_and_then_follows_its_schedule(schedule, rates):
    config = exact(learning_rate=1.0, warmup_updates=2, lr_schedule=schedule)
    found = [learning_rate(config, version, 6) for version in range(1, 7)]
    assert found == pytest.approx([0.5, 1, *rates], abs=1e-3)


def test_each_rank_has_a_part_of_each_minibatch_and_no_trajectory_is_cut(model):
    [one] = examples(tiny.load(model))[:1]
    batch = [replace(one, trajectory=n) for n in (0, 1, 1, 1, 2, 3, 4, 5, 6, 7)]
    shares = shares_of(batch, [1] * 10, ranks=2, minibatches=2)
    assert [[e.trajectory for e in own] for own in shares] == [[0, 1, 1, 1, 4, 5], [2, 3, 6, 7]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", r"own.py:loss raised ZeroDivisionError.*\(own.py, line 2\)"),
        ("new.sum()", r"returned shape \[\] for a trajectory of 3 tokens"),
        ("[new]", "returned <class 'list'>"),
        ("new / advantages", "NaN or infinite"),
        ("(new - old).abs().sqrt()", "NaN or infinite"),
        ("old * advantages", "has no gradient"),
    ],
)
def test_a_user_s_loss_that_fails_is_named(tmp_path, body, message):
    (tmp_path / "own.py").write_text(f"def loss(new, old, advantages, ages):\n    return {body}\n")
    with pytest.raises(InputError, match=f"train.loss: .*{message}"):
        load_loss(f"{tmp_path}/own.py:loss")
