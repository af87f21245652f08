"""Each version is the model that the user named, with the parts that the trainer does not load."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from rollouts.base.errors import InputError
from rollouts.inference.servers.checks import check_model
from rollouts.models.loading import HOST, load_model
from rollouts.models.untrained import read_untrained
from rollouts.trainer.trainer import Trainer
from tests import tiny
from tests.trainer.test_trainer import DEVICE, exact, examples


def multi_token(folder):
    """As in DeepSeek-V3, the multi-token head is one layer more than the config counts."""
    tiny.save_model(folder, "deepseek_v3")
    tiny.add_tensors(folder, {"model.layers.2.eh_proj.weight": torch.randn(32, 64)})
    return folder


MODELS = {
    "vision": tiny.save_multimodal,
    "vision, tied": lambda folder: tiny.save_multimodal(folder, tie_word_embeddings=True),
    "vision, experts": lambda folder: tiny.save_multimodal(folder, "qwen3_5_moe"),
    "multi-token": multi_token,
}


def settings(folder):
    return json.loads((folder / "config.json").read_bytes())


def trained(start, folder):
    trainer = Trainer(start, exact(learning_rate=0.01), 1.0, DEVICE)
    trainer.sft_step(examples(tiny.load(start).float()))
    trainer.snapshot().write(folder)
    return trainer


@pytest.mark.parametrize("kind", MODELS)
def test_a_resumed_run_saves_and_publishes_the_whole_model(kind, tmp_path):
    start = MODELS[kind](tmp_path / "start")
    trained(start, tmp_path / "v1")
    trainer = trained(tmp_path / "v1", saved := tmp_path / "v2")
    shutil.rmtree(tmp_path / "v1")
    trainer.publish(tmp_path / "published", torch.float32, is_for_server=True)

    named, stored = tiny.stored_tensors(start), tiny.stored_tensors(saved)
    published = load_file(tmp_path / "published")
    assert named.keys() == stored.keys() == published.keys()
    assert all(torch.equal(each, published[name]) for name, each in stored.items())
    for name, each in named.items():
        if any(part in name for part in ("visual", "mtp", "eh_proj")):
            assert torch.equal(stored[name], each)
        elif "embed_tokens" in name:
            assert not torch.equal(stored[name], each.float())
    assert all(settings(saved)[e] == settings(start)[e] for e in ("model_type", "architectures"))
    assert check_model(str(start), saved) is None


def test_a_multimodal_checkpoint_loads_whole_and_in_the_precision_that_it_was_trained_in(tmp_path):
    trained(tiny.save_multimodal(tmp_path / "start"), saved := tmp_path / "v1")
    _, report = AutoModelForImageTextToText.from_pretrained(saved, output_loading_info=True)
    assert not report["missing_keys"]
    assert tiny.load(saved).dtype == torch.float32
    assert (saved / "preprocessor_config.json").is_file()


@pytest.mark.parametrize("max_shard_size", ["1GB", "20KB"])
def test_what_a_user_s_trainer_saves_is_completed(tmp_path, max_shard_size):
    start, saved = tiny.save_multimodal(tmp_path / "start"), tmp_path / "v1"
    model = load_model(start, HOST)
    model.save_pretrained(saved, max_shard_size=max_shard_size)
    read_untrained(model, start).add_to(saved)
    assert tiny.stored_tensors(saved).keys() == tiny.stored_tensors(start).keys()
    assert settings(saved)["model_type"] == "qwen3_5"
    assert tiny.load(saved).num_parameters() == model.num_parameters()


def test_a_stored_run_that_has_only_the_language_model_goes_on(tmp_path):
    start, old = tiny.save_multimodal(tmp_path / "start"), tmp_path / "v0"
    load_model(start, HOST).save_pretrained(old)
    tiny.tokenizer().save_pretrained(old)
    trained(old, tmp_path / "v1")
    assert tiny.stored_tensors(tmp_path / "v1").keys() == tiny.stored_tensors(old).keys()
    assert check_model(str(start), old) is None


def test_a_server_with_another_language_model_is_refused(tmp_path):
    ours = tiny.save_multimodal(tmp_path / "ours")
    theirs = tiny.save_multimodal(tmp_path / "theirs", intermediate_size=16)
    with pytest.raises(InputError, match="whose intermediate_size is 16"):
        check_model(str(theirs), ours)


def test_no_stale_copy_of_a_tied_tensor_is_carried(tmp_path):
    start = tiny.save_model(tmp_path / "start", tie_word_embeddings=True)
    embedding = tiny.stored_tensors(start)["model.embed_tokens.weight"]
    tiny.add_tensors(start, {"lm_head.weight": embedding.clone()})
    trained(start, tmp_path / "v1")
    assert "lm_head.weight" not in tiny.stored_tensors(tmp_path / "v1")


def test_no_stale_copy_of_a_renamed_tensor_is_carried(tmp_path):
    start = tiny.save_model(tmp_path / "start", "gpt2")
    named = tiny.stored_tensors(start)
    bare = {name.removeprefix("transformer."): each.clone() for name, each in named.items()}
    save_file(bare, start / "model.safetensors", metadata={"format": "pt"})
    trained(start, tmp_path / "v1")
    assert len(tiny.stored_tensors(tmp_path / "v1")) == len(named)
