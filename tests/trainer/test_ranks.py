"""Two FSDP ranks, as real processes on loopback, against one."""

import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from rollouts.trainer.ranks import listen
from tests import tiny
from tests.project import ROOT
from tests.trainer.test_trainer import examples
from tests.trainer.two_ranks import CONFIG, other_algorithms, resumed, steps

FAMILIES = ["llama", "gpt2", "qwen3_moe", "qwen3_next", "qwen3_5"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    folders = [root / family for family in FAMILIES]
    for folder in folders:
        save = tiny.save_multimodal if folder.name == "qwen3_5" else tiny.save_model
        model = tiny.load(save(folder / "start", folder.name)).float()
        (folder / "batch").write_bytes(pickle.dumps(examples(model, drift=0.1)))
        steps(resumed(folder, "start", CONFIG), folder, "one")
    with listen("127.0.0.1") as listener:
        words = [listener.getsockname()[1], listener.fileno(), *folders]
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.trainer.two_ranks", *map(str, [rank, *words])],
                pass_fds=[listener.fileno()],
                cwd=ROOT,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
            for rank in range(2)
        ]
    try:
        assert [each.wait(200) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    return root


def test_minibatches_a_kl_term_and_an_adapter_give_two_ranks_the_steps_of_one(root):
    folder = root / FAMILIES[0]
    two = pickle.loads((folder / "algorithms0").read_bytes())
    assert two == [pytest.approx(each, rel=2e-3, abs=1e-6) for each in other_algorithms(folder)]


def check_same(one, other):
    ours, theirs = (json.loads((each / "metrics.json").read_bytes()) for each in (one, other))
    assert [each["skipped"] for each in ours] == [False, True, False, False]
    for mine, its in zip(ours, theirs, strict=True):
        known = [key for key, value in its.items() if isinstance(value, int | float)]
        assert mine["by_age"] == its["by_age"]
        assert [mine[e] for e in known] == pytest.approx([its[e] for e in known], rel=1e-3)
    start, ours, theirs = (
        torch.nn.utils.parameters_to_vector(tiny.load(each).parameters())
        for each in (one.with_name("start"), one, other)
    )
    assert (ours - theirs).norm() < 0.02 * (ours - start).norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_take_the_steps_of_one_and_each_writes_its_share(root, family):
    check_same(root / family / "one", root / family / "two")
    shares = [load_file(each) for each in (root / family / "two").glob("model-0*.safetensors")]
    assert len(shares) == 2 and all(shares)
    one, two = (tiny.stored_tensors(root / family / each) for each in ("one", "two"))
    assert one.keys() == two.keys()
    assert len([*(root / family / "two").glob("adamw-*.safetensors")]) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sharded_checkpoint_is_of_the_model_that_the_user_named(root, family):
    start, two = root / family / "start", root / family / "two"
    named, saved = (json.loads((each / "config.json").read_bytes()) for each in (start, two))
    assert all(saved[key] == named[key] for key in ("architectures", "model_type"))
    index = json.loads((two / "model.safetensors.index.json").read_bytes())
    assert index["weight_map"].keys() == tiny.stored_tensors(start).keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_goes_on_under_another_number_of_ranks(root, family):
    folder = root / family
    for name in ("one", "two"):
        steps(resumed(folder, name, CONFIG), folder, f"{name}-one")
    check_same(folder / "one-one", folder / "one-two")
    check_same(folder / "one-one", folder / "two-one")
