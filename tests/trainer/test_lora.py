"""LoRA, from the trainer to an engine, a checkpoint and a merged model."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from rollouts.base.shared_memory import SharedMemory
from rollouts.config.schema import Config, TrainConfig
from rollouts.models.files import ADAPTER_FILE
from rollouts.models.memory_plan import DeviceUsers, Hardware, ModelSizes, plan_memory
from rollouts.trainer.trainer import Trainer
from tests import tiny
from tests.inference.bench import Bench
from tests.inference.streams import text
from tests.project import in_process
from tests.trainer.test_algorithms import (
    FORMULAS,
    TEMPERATURE,
    gradient_of,
    plain_loss,
    stale_batch,
)
from tests.trainer.test_trainer import DEVICE, exact, examples

LORA = {"lora_rank": 4, "lora_alpha": 8, "learning_rate": 0.03}


def trained(first, steps=2, **settings):
    trainer = Trainer(first, exact(**LORA | settings), TEMPERATURE, DEVICE)
    for _ in range(steps):
        trainer.sft_step(examples(tiny.load(first)))
    trainer.snapshot(str(first)).write(folder := first.with_name("v2"), folder)
    return trainer, folder


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "kimi_linear"])
def test_an_engine_samples_from_a_published_adapter_as_transformers_does_from_its_checkpoint(
    family, tmp_path
):
    first, memory = tiny.save_model(tmp_path / "v0", family), SharedMemory()
    trainer, folder = trained(first)
    (tmp_path / ADAPTER_FILE).symlink_to(memory.path)
    for name, content in trainer.publish(tmp_path / ADAPTER_FILE, torch.float32, False).items():
        (tmp_path / name).write_text(content)
    assert all(".lora_" in name for name in load_file(folder / ADAPTER_FILE))
    assert not [*folder.glob("model*")]
    bench = Bench(first, across_updates="recompute", train={"lora_rank": 4})
    for version, source in enumerate((tmp_path, folder), 1):
        bench.update(source, version, free_memory=version == 2)
        bench.ask("a", text(20, version))
        bench.run()
    assert bench.error([None, *map(tiny.load, (folder, folder))]) < 1e-4
    assert bench.error([None, *map(tiny.load, (first, first))]) > 1e-2


def test_its_gradient_is_peft_s_and_its_kl_is_toward_the_base(tmp_path):
    _, folder = trained(first := tiny.save_model(tmp_path / "v0"))
    plain = PeftModel.from_pretrained(tiny.load(first), folder, is_trainable=True)
    batch = stale_batch(plain)
    plain_loss(plain, tiny.load(first), batch, FORMULAS["clip"], False, 0.5, 0.5).backward()
    expected = torch.cat([e.grad.flatten() for e in plain.parameters() if e.requires_grad])
    settings = {"loss": "clip", "ratio_min": 0.9, "ratio_max": 1.1, "max_grad_norm": 1e9}
    config = exact(**LORA, **settings, kl_weight=0.5, entropy_weight=0.5, micro_batch_tokens=24)
    found, _ = gradient_of(Trainer(folder, config, TEMPERATURE, DEVICE, first=first), batch)
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_it_goes_on_from_a_checkpoint_as_if_it_had_not_stopped(tmp_path):
    trainer, folder = trained(first := tiny.save_model(tmp_path / "v0"))
    again = Trainer(folder, exact(**LORA), TEMPERATURE, DEVICE, first=first)
    again.load_optimizer(folder)
    again.move_to(DEVICE)
    batch = examples(tiny.load(first))
    losses = [[each.sft_step(batch).loss for _ in range(2)] for each in (trainer, again)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_in_bfloat16_the_base_takes_two_bytes_a_parameter_and_the_adapter_learns(tmp_path):
    trainer, _ = trained(first := tiny.save_model(tmp_path / "v0"), steps=0, dtype="bfloat16")
    kinds = {(each.requires_grad, each.dtype) for each in trainer._model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    losses = [trainer.sft_step(examples(tiny.load(first))).loss for _ in range(4)]
    assert losses[-1] < losses[0] - 0.1


def test_one_command_merges_an_adapter_even_after_its_run_has_moved(tmp_path):
    _, folder = trained(tiny.save_model(tmp_path / "run/v0"))
    ids = [*range(5, 25)]
    expected = tiny.plain_logprobs(tiny.load(folder), ids)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert in_process("merge", moved / "v2", "--out", tmp_path / "merged")[0] == 0
    assert not (tmp_path / "merged" / ADAPTER_FILE).exists()
    assert (tiny.plain_logprobs(tiny.load(tmp_path / "merged"), ids) - expected).abs().max() < 1e-4
    assert in_process("merge", moved / "v2", "--out", tmp_path / "merged")[0] == 2
    assert in_process("merge", moved / "v0", "--out", tmp_path / "other")[0] == 2


def test_the_plan_has_room_for_8b_and_its_whole_context_on_one_h100():
    qwen3_8b = ModelSizes(8_190_000_000, 36, 4096, 151_936, 73_728, 75_776, 40_960)
    config, h100 = Config(train=TrainConfig(lora_rank=32)), Hardware("cuda", 85_000_000_000, 2, 2)
    plan = plan_memory(config, qwen3_8b, h100, DeviceUsers(engines=1, ranks=1))
    assert min(plan.trainable_tokens, plan.kv_bytes // (2 * 73_728)) >= 40_960
