import pytest
import torch

from rollouts.config import TrainConfig
from rollouts.errors import RunError
from rollouts.learn.examples import Example
from rollouts.learn.packing import pack
from rollouts.learn.trainer import Trainer
from tests import tiny

CPU = torch.device("cpu")
PROMPT = list(range(10, 30))
SEQUENCES = [
    ([*PROMPT, 40, 41, 42, 43, 44], [20, 21, 24], 1.0),
    ([*PROMPT, 40, 41, 50], [20, 21, 22], -0.5),
    ([*PROMPT, 40, 41, 50], [22], 0.25),
    ([*PROMPT, 60, 61], [20, 21], -1.0),
    ([7, 8, 9, 10], [2, 3], 2.0),
]


def examples(model, temperature=1.0, drift=0.0):
    return [
        Example(
            token_ids=ids,
            targets=targets,
            logprobs=(tiny.plain_logprobs(model, ids, temperature)[targets] + drift).tolist(),
            advantage=advantage,
        )
        for ids, targets, advantage in SEQUENCES
    ]


@pytest.mark.parametrize("micro_batch_tokens", [1, 512])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_step_is_that_of_the_formula_on_separate_sequences(family, micro_batch_tokens, tmp_path):
    reference = tiny.load(tiny.save_model(tmp_path / "v0", family))
    batch = examples(reference, temperature=0.7, drift=0.1)
    loss = 0
    for each in batch:
        new = tiny.plain_logprobs(reference, each.token_ids, 0.7)[each.targets]
        loss -= ((new - torch.tensor(each.logprobs)).exp() * each.advantage).sum() / 40
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in reference.parameters()])

    config = TrainConfig(learning_rate=1e-3, micro_batch_tokens=micro_batch_tokens)
    trainer = Trainer(tmp_path / "v0", config, 0.7, CPU)
    with torch.device("meta"):  # a tensor made without naming its device would fail here
        metrics = trainer.update(batch, sampled_tokens=40)
    trainer.save(tmp_path / "v1")

    assert (metrics.loss, metrics.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
    stepped = tiny.load(tmp_path / "v1").parameters()
    for before, after in zip(reference.parameters(), stepped, strict=True):
        clear = before.grad.abs() > 1e-4  # Adam's first step is the gradient's sign
        assert torch.allclose((before - after)[clear], 1e-3 * before.grad.sign()[clear], atol=1e-5)


def test_a_shared_prefix_is_computed_once(model):
    loaded = tiny.load(model)
    [tree] = pack(loaded, examples(loaded), max_tokens=512)
    assert len(tree.tokens) == 3 + 20 + 4 + 1


def test_the_cold_start_lowers_its_loss(model):
    batch = examples(tiny.load(model))
    losses = Trainer(model, TrainConfig(), 1.0, CPU).cold_start([batch] * 10, learning_rate=1e-2)
    logprobs = [value for each in batch for value in each.logprobs]
    assert losses[0] == pytest.approx(-sum(logprobs) / len(logprobs), rel=1e-4)
    assert losses[-1] < losses[0] / 2


def test_a_gradient_that_is_not_finite_is_an_error_and_no_step(model):
    huge = Example(token_ids=[2, 3], targets=[1], logprobs=[-5.5], advantage=1e38)
    trainer = Trainer(model, TrainConfig(ratio_min=0, ratio_max=1e9), 1.0, CPU)
    with pytest.raises(RunError, match="not finite"):
        trainer.update([huge], sampled_tokens=1)
