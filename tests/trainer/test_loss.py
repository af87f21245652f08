from math import isfinite, log

import pytest
import torch

from rollouts.config.schema import TrainConfig
from rollouts.trainer.objectives import PolicyTokens
from rollouts.types.examples import Example


def loss_and_gradient(log_ratios, advantages, **config):
    log_ratio = torch.tensor(log_ratios, requires_grad=True)
    examples = [Example(token_ids=[], targets=[1], logprobs=[0], advantage=e) for e in advantages]
    tokens = PolicyTokens(examples, TrainConfig(**config), 1, None, torch.device("cpu"))
    loss = tokens.loss(log_ratio, torch.arange(len(examples)))
    loss.backward()
    return loss.item(), log_ratio.grad.tolist()


def test_a_ratio_outside_the_interval_is_gated_whatever_the_sign_of_its_advantage():
    ratios, advantages = [1.0, 1.5, 0.4, 0.4, 2.5, 2.5], [2.0, -1.0, 1.0, -1.0, 1.0, -1.0]
    loss, gradient = loss_and_gradient([log(ratio) for ratio in ratios], advantages)
    assert loss == pytest.approx(-0.5)
    assert gradient == pytest.approx([-2.0, 1.5, 0, 0, 0, 0])


def test_the_penalty_applies_to_gated_tokens_too():
    assert loss_and_gradient([2.0], [5.0], beta=0.25) == (1.0, [1.0])


def test_a_ratio_that_overflows_gives_no_nan():
    assert loss_and_gradient([200.0], [1.0]) == (0.0, [0.0])


def test_clipping_stops_only_a_ratio_that_its_advantage_would_push_further_out():
    """-min(r * A, clip(r, 0.8, 1.2) * A) is -2, 1.1, -0.5, 0.8, -1.2 and 1.5."""
    ratios, advantages = [1.0, 1.1, 0.5, 0.5, 1.5, 1.5], [2.0, -1.0, 1.0, -1.0, 1.0, -1.0]
    loss, gradient = loss_and_gradient(list(map(log, ratios)), advantages, loss="clip")
    assert loss == pytest.approx(-0.3, abs=1e-6)
    assert gradient == pytest.approx([-2.0, 1.1, -0.5, 0, 0, 1.5])


def test_each_bound_can_be_set_alone():
    settings = {"loss": "clip", "ratio_max": 1.28}
    loss, gradient = loss_and_gradient([log(1.25), log(1.5), log(0.7)], [1, 1, -1.0], **settings)
    assert (loss, gradient) == (pytest.approx(-1.25 - 1.28 + 0.8), pytest.approx([-1.25, 0, 0]))


@pytest.mark.parametrize("advantage", [1.0, -1.0, 0.0])
def test_a_clipped_ratio_that_overflows_gives_no_nan(advantage):
    loss, gradient = loss_and_gradient([200.0], [advantage], loss="clip")
    assert isfinite(loss) and gradient == [0.0]
