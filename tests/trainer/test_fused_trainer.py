"""The trainer on a GPU's path: FlashAttention, and compiled layers."""

import pytest
import torch

from rollouts.config.schema import TrainConfig
from rollouts.models import fusion
from rollouts.trainer import flash_attention
from rollouts.trainer.flash_attention import FlashAttention
from rollouts.trainer.masked_attention import MaskedAttention
from rollouts.trainer.trainer import Trainer
from rollouts.types.examples import Example
from tests import tiny
from tests.gpu_stand_ins import as_on_a_gpu  # noqa: F401
from tests.trainer.test_trainer import DEVICE, gradients, long_examples

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")


@pytest.mark.parametrize(
    "family",
    [
        "deepseek_v3",
        pytest.param("qwen3_moe", marks=pytest.mark.slow),
        *(
            pytest.param(each, marks=[pytest.mark.slow, pytest.mark.exhaustive])
            for each in ("qwen3", "gemma3_text")
        ),
    ],
)
def test_it_changes_the_gradient_by_rounding_alone(family, tmp_path, monkeypatch):
    monkeypatch.setattr(flash_attention, "GATHERED_TOKENS", 500)
    model = tiny.save_model(tmp_path, family, initializer_range=0.05, num_experts_per_tok=4)
    trainer = Trainer(model, TrainConfig(dtype="bfloat16"), 1.0, DEVICE)
    assert (trainer.notices, trainer._trees.planner) == ([], FlashAttention)
    batch = long_examples(tiny.load(model))
    exact = torch.nn.utils.parameters_to_vector(gradients(model, batch)[1].values())
    for size, recomputes in [(10_000, False), (250, True)]:
        settings = {"micro_batch_tokens": size, "activation_checkpointing": recomputes}
        _, found = gradients(model, batch, dtype="bfloat16", **settings)
        gap = torch.nn.utils.parameters_to_vector(found.values()) - exact
        assert 1e-3 < gap.norm() / exact.norm() < 0.05


@pytest.mark.parametrize(
    "family", ["qwen3", pytest.param("qwen3_moe", marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
def test_all_layers_and_all_lengths_share_one_compilation(family, tmp_path, monkeypatch):
    counts = []
    for layers in (1, 4):
        torch.compiler.reset()
        graphs = []
        monkeypatch.setattr(fusion, "BACKEND", lambda e, _, own=graphs: own.append(e) or e.forward)
        model = tiny.save_model(tmp_path, family, num_hidden_layers=layers, initializer_range=0.02)
        trainer = Trainer(model, TrainConfig(dtype="bfloat16"), 1.0, DEVICE)
        counts.append(len(graphs))
    for length in (2, 32, 64, 700):
        trainer.sft_step([Example(token_ids=[5] * (length + 1), targets=[length])])
    assert counts == [len(graphs)] * 2 and not trainer.notices
    assert any("rsqrt" in each.code and "neg" in each.code for each in graphs)  # norm and rotation
    assert not any(".item()" in each.code for each in graphs)


def test_a_kernel_that_is_wrong_is_left_off_and_named(tmp_path, monkeypatch):
    backward = flash_attention._Flash.backward

    def forgets_the_keys(context, d_output):
        d_query, d_key, *rest = backward(context, d_output)
        return d_query, d_key / 2, *rest

    monkeypatch.setattr(flash_attention._Flash, "backward", staticmethod(forgets_the_keys))
    model = tiny.save_model(tmp_path, "deepseek_v3")
    trainer = Trainer(model, TrainConfig(dtype="bfloat16"), 1.0, DEVICE)
    assert "without FlashAttention" in trainer.notices[0]
    assert trainer._trees.planner is MaskedAttention
