from math import log

import pytest
import torch

from rollouts.config.schema import SamplingConfig
from rollouts.inference.embedded import sampler
from rollouts.inference.embedded.batcher import DeviceTurn
from rollouts.inference.embedded.distortions import distorted
from rollouts.inference.protocol import Request

WEIGHTS = [16.0, 8.0, 4.0, 0.25]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, WEIGHTS),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"top_k": 2}, [16, 8, 0, 0]),
        ({"top_p": 0.8}, [16, 8, 0, 0]),
        ({"top_p": 0.8, "temperature": 2}, [4, 8**0.5, 2, 0]),
        ({"min_p": 0.2}, [16, 8, 4, 0]),
        ({"repetition_penalty": 2}, [4, 8**0.5, 4, 0.0625]),
        ({"presence_penalty": log(2)}, [16, 4, 4, 0.25]),
        ({"frequency_penalty": log(2)}, [16, 2, 4, 0.25]),
    ],
)
def test_tokens_come_from_what_is_left_with_its_log_probabilities(settings, weights):
    """The prompt is tokens 0 and 3, and token 1 has been sampled twice."""
    sampling, turns = SamplingConfig(**settings), []
    for seed in range(2000):
        request = Request(
            **{"stream": "s", "trajectory": 0, "token_ids": (0, 3), "max_tokens": 9},
            **{"temperature": sampling.temperature, "stop_ids": frozenset(), "seed": seed},
        )
        turns.append(DeviceTurn(request))
        turns[-1].tokens += [1, 1]
    logits = torch.tensor([WEIGHTS] * len(turns)).log()
    drawn = dict(sampler.sample(distorted(logits, turns, sampling), turns).tolist())
    expected = {token: log(each / sum(weights)) for token, each in enumerate(weights) if each}
    assert drawn == pytest.approx(expected, abs=1e-5)
