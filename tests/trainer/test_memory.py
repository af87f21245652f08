"""The memory plan for given hardware, and a trainer that runs out all the same."""

import pytest
import torch
from transformers import AutoConfig

from rollouts.base.errors import InputError, RunError
from rollouts.config.schema import Config, TrainConfig
from rollouts.config.toml import convert, overridden
from rollouts.models.loading import HOST
from rollouts.models.memory_plan import DeviceUsers, Hardware, plan_memory
from rollouts.models.sizes import model_sizes
from rollouts.trainer.micro_batches import MicroBatches
from rollouts.trainer.trainer import Trainer
from rollouts.trainer.tree_model import TreeModel
from rollouts.types.examples import Example
from tests import tiny
from tests.benchmarks.shapes import SHAPES
from tests.inference.bench import Bench
from tests.trainer.test_trainer import DEVICE, exact, gradients, long_examples

H100, BOTH = Hardware("cuda", 81_559 * 2**20, 2, 2), DeviceUsers(engines=1, ranks=1)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    sizes = {}
    for name, shape in SHAPES.items():
        AutoConfig.for_model("qwen3", **shape).save_pretrained(
            folder := tmp_path_factory.mktemp("m")
        )
        sizes[name] = model_sizes(folder)
    assert (sizes["1.7B"].parameters, sizes["1.7B"].token_kv) == (1_720_574_976, 57_344)

    def plan(name, *settings, hardware=H100, device_users=BOTH):
        return plan_memory(
            convert(overridden({}, settings), Config), sizes[name], hardware, device_users
        )

    return plan


def test_a_small_model_s_engine_and_trainer_both_stay_on_an_h100(plan):
    found = plan("1.7B")
    assert not (found.engine_leaves or found.trainer_leaves)
    assert found.kv_bytes > 64 * 2048 * 114_688 and found.trainable_tokens >= 40_960
    assert (found.max_batch, found.micro_batch_tokens) == (256, 8192)
    assert found.kv_bytes + (2 + 16) * 1.72e9 + 8192 * 2.1e6 < 0.9 * H100.memory_bytes


def test_what_is_cheapest_to_bring_back_leaves_first(plan):
    longer = plan("1.7B, 128k")
    assert (longer.engine_leaves, longer.trainer_leaves) == (True, False)
    assert longer.trainable_tokens >= 131_072 and longer.kv_bytes >= 131_072 * 114_688
    smaller = plan("1.7B", hardware=H100._replace(memory_bytes=42 * 10**9))
    assert (smaller.engine_leaves, smaller.trainer_leaves) == (True, True)


def test_an_engine_that_samples_during_updates_never_leaves(plan):
    found = plan("1.7B, 128k", "schedule.placement=disaggregated")
    assert not found.engine_leaves and 0 < found.trainable_tokens < 131_072


def test_each_has_a_whole_gpu_if_it_is_alone_and_a_key_overrides_each_size(plan):
    assert plan("1.7B", device_users=DeviceUsers(1, 0)).kv_bytes > 70e9
    assert plan("1.7B", device_users=DeviceUsers(2, 0)).kv_bytes < 35e9
    assert plan("1.7B", device_users=DeviceUsers(0, 1)).micro_batch_tokens > 16_384
    found = plan("1.7B", "kv.device_bytes=5e9", "engine.max_batch=7", "train.micro_batch_tokens=99")
    assert (found.kv_bytes, found.max_batch, found.micro_batch_tokens) == (5e9, 7, 99)


def test_a_config_that_cannot_fit_is_refused_with_one_that_does(plan):
    with pytest.raises(InputError, match=r"131 GB.*train.ranks = 3.*up to 3\.\dB.*collect"):
        plan("8B")
    assert plan("8B", "train.ranks=3").trainable_tokens > 8192
    assert plan("8B", "train.kind=none", device_users=DeviceUsers(1, 0)).kv_bytes > 55e9
    with pytest.raises(InputError, match=r"kv\.device_bytes: .* room for 7\d,"):
        plan("1.7B", "kv.device_bytes=80e9")
    with pytest.raises(InputError, match=r"no room for KV.*engine\.gpus"):
        plan("8B", hardware=H100._replace(memory_bytes=16 * 10**9), device_users=DeviceUsers(1, 0))


def test_on_a_cpu_the_sizes_follow_the_machine_s_memory(plan):
    small, large = (plan("1.7B", hardware=Hardware("cpu", e * 10**9, 4, 4)) for e in (48, 256))
    assert small.kv_bytes < large.kv_bytes / 10 and small.micro_batch_tokens < 2048
    assert (large.max_batch, large.micro_batch_tokens) == (64, 2048)
    with pytest.raises(InputError, match="does not fit in this device's 24 GB"):
        plan("1.7B", hardware=Hardware("cpu", 24 * 10**9, 4, 4))


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", "qwen3_next"])
def test_the_estimate_of_a_token_s_kv_is_what_the_engine_finds(family, tmp_path):
    folder = tiny.save_model(tmp_path, family)
    assert 4 * model_sizes(folder).token_kv == Bench(folder).engine.facts.token_bytes


def test_the_estimate_of_a_token_s_activations_is_near_what_is_kept(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3", hidden_size=64, intermediate_size=192, head_dim=16)
    trainer, kept = Trainer(folder, exact(), 1.0, HOST), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.sft_step([Example(token_ids=[5] * 1001, targets=[1000])])
    sizes = model_sizes(folder)
    assert 0.7 < sum(kept.values()) / (1000 * 4 * sizes.layers * sizes.layer_activations) < 1.5


def test_only_the_trees_that_need_it_are_recomputed(model, monkeypatch):
    trainer, asked = Trainer(model, exact(), 1.0, DEVICE), []
    trainer.micro_batches, recomputing = MicroBatches(50, 200), TreeModel.recomputing
    monkeypatch.setattr(
        TreeModel, "recomputing", lambda e, on: asked.append(on) or recomputing(e, on)
    )
    trainer.sft_step([Example(token_ids=[n] * n, targets=[n - 1]) for n in (202, 201)])
    assert asked == [True, False]


def with_room_for(tokens, monkeypatch):
    """Memory runs out after some passes have left their gradients."""
    forward = TreeModel.forward

    def limited(model, tree, *rest):
        result = forward(model, tree, *rest)
        if len(tree.tokens) > tokens:
            result.loss.backward()
            torch.empty(2**50, device=DEVICE)
        return result

    monkeypatch.setattr(TreeModel, "forward", limited)


def test_a_trainer_that_runs_out_of_memory_cuts_its_work_and_takes_the_same_step(
    model, monkeypatch
):
    batch = long_examples(tiny.load(model))
    _, expected = gradients(model, batch)
    with_room_for(600, monkeypatch)
    _, found = gradients(model, batch, micro_batch_tokens=4096, activation_checkpointing=False)
    assert all(torch.allclose(found[name], each, atol=2e-5) for name, each in expected.items())
    trainer = Trainer(model, exact(micro_batch_tokens=2048), 1.0, DEVICE)
    trainer.update(batch, 40)
    assert trainer.micro_batch_tokens == 512 and "micro-batches of 512" in trainer.notices[-1]


def test_one_sequence_that_cannot_fit_names_the_key(model, monkeypatch):
    with_room_for(600, monkeypatch)
    with pytest.raises(RunError, match=r"one sequence of 800 tokens.*sampling\.max_context=600"):
        Trainer(model, TrainConfig(), 1.0, DEVICE).sft_step(
            [Example(token_ids=[5] * 800, targets=[799])]
        )
