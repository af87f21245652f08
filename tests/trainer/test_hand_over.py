"""A version on its way to an engine through shared memory, and to the disk behind the run."""

import pytest
import torch
from safetensors.torch import load_file

from rollouts.base.shared_memory import SharedMemory
from rollouts.models.files import PUBLISHED_FILE, copy_model
from rollouts.trainer.trainer import Trainer
from tests import tiny
from tests.inference.bench import Bench
from tests.inference.streams import text
from tests.trainer.test_trainer import DEVICE, exact, examples


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *(("llama", {"tie_word_embeddings": True}), ("phi", {}), ("gpt2", {})),
        *(("qwen3_moe", {}), ("kimi_linear", {})),
    ],
)
def test_an_engine_samples_from_published_weights_as_from_their_checkpoint(
    family, changes, tmp_path
):
    folders = [
        tiny.save_model(tmp_path / "v0", family, **changes),
        tmp_path / "v1",
        tmp_path / "v2",
    ]
    trainer = Trainer(folders[0], exact(learning_rate=0.03), 1.0, DEVICE)
    bench, memory = Bench(folders[0], across_updates="recompute"), SharedMemory()
    (tmp_path / PUBLISHED_FILE).symlink_to(memory.path)
    for version in (1, 2):
        trainer.sft_step(examples(tiny.load(folders[0])))
        trainer.publish(tmp_path / PUBLISHED_FILE, torch.float32, is_for_server=False)
        trainer.snapshot().write(folders[version])
        bench.update(tmp_path, version, free_memory=version == 2)
        bench.ask("a", text(20, version))
        bench.run()
    assert bench.error([*map(tiny.load, folders)]) < 1e-4


def test_a_server_gets_a_transformers_folder_of_two_bytes_a_parameter(tmp_path):
    start, memory = tiny.save_model(tmp_path / "v0", "qwen3_moe"), SharedMemory()
    copy_model(start, tmp_path / "new", weights=False)
    (file := tmp_path / "new/model.safetensors").symlink_to(memory.path)
    Trainer(start, exact(), 1.0, DEVICE).publish(file, torch.bfloat16, is_for_server=True)
    stored, published = load_file(start / "model.safetensors"), load_file(file)
    assert stored.keys() == published.keys()
    for name, each in stored.items():
        assert torch.equal(published[name], each.bfloat16() if each.ndim > 1 else each)
    assert tiny.load(tmp_path / "new").num_parameters() == tiny.load(start).num_parameters()


def test_a_snapshot_is_of_its_own_version_however_late_it_is_written(model, tmp_path):
    batch = examples(tiny.load(model))
    for name, later_steps in {"at once": 0, "late": 2}.items():
        trainer = Trainer(model, exact(learning_rate=1e-2), 1.0, DEVICE)
        trainer.sft_step(batch)
        snapshot = trainer.snapshot()
        losses = [trainer.sft_step(batch).loss for _ in range(later_steps)]
        snapshot.write(tmp_path / name, tmp_path / name)
    assert losses[1] < losses[0]
    for file in ("model.safetensors", "adamw.safetensors"):
        once, late = (load_file(tmp_path / name / file) for name in ("at once", "late"))
        assert all(torch.allclose(each, late[name], atol=1e-6) for name, each in once.items())
