"""`check` on the keys of the algorithms, and on a user's own functions."""

import pytest

from rollouts.base.errors import InputError
from rollouts.config.file import load_config
from rollouts.driver.checks import check_training_code
from tests.project import ROOT, in_process

EXAMPLES = sorted((ROOT / "examples/algorithms").glob("*.toml"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda each: each.stem)
def test_an_example_passes_its_check(example):
    assert in_process("check", example)[0] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.advantage=gpro"], "train.advantage: 'gpro' is neither.*rloo, grpo, dr_grpo"),
        (["train.lora_alpha=8"], "no effect without train.lora_rank"),
        (["train.lora_rank=8", "cold_start.steps=1"], "a cold start trains the whole model"),
        (["train.minibatches=33"], "only 32 trajectories"),
        (["train.keep_best=true"], "eval = true"),
        (["effort.overlong_tokens=51"], "sampling.max_tokens"),
        (["train.loss=own.py:loss"], "train.ratio_max has no effect"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_config(ROOT / "examples/algorithms/dapo.toml", settings)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("(reward - mean(others)) / pstdev(others)", r"ZeroDivisionError.*line 3\), given 0 and"),
        ("float('nan')", "returned nan"),
        ("[reward - each for each in others]", r"returned \[1.0, 0.5, 0.0\].*one finite number"),
    ],
)
def test_a_user_s_advantage_that_fails_is_named(tmp_path, capsys, body, message):
    text = f"from statistics import mean, pstdev\ndef own(reward, others):\n    return {body}\n"
    (tmp_path / "a.py").write_text(text)
    setting = f"train.advantage={tmp_path}/a.py:own"
    with pytest.raises(InputError, match=f"train.advantage: a.py:own .*{message}"):
        check_training_code(load_config(EXAMPLES[0], [setting]).train)
    assert in_process("check", EXAMPLES[0], "--set", setting)[0] == 2
    assert "a.py:own" in capsys.readouterr().err
