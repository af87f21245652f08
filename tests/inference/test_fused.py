"""The engine on a GPU's path: fused attention, compiled layers and graphs."""

import pytest
import torch

from rollouts.inference.embedded import fused_attention, graphs
from tests import tiny
from tests.gpu_stand_ins import HAS_GPU, as_on_a_gpu  # noqa: F401
from tests.inference.bench import Bench
from tests.inference.streams import text

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")
SMALL = {"num_key_value_heads": 1, "num_attention_heads": 2}
ALL = "threads, fused attention, compiled layers, CUDA graphs"


def warnings(bench):
    return " ".join(bench.engine.measure(0).warnings)


@pytest.mark.parametrize(
    ("family", "features"),
    [
        ("qwen3", ALL),
        pytest.param("qwen3_moe", ALL, marks=pytest.mark.slow),
        pytest.param("gemma3_text", ALL, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param("gpt2", ALL, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param("qwen3_next", "threads, fused attention", marks=pytest.mark.slow),
        ("deepseek_v3", "threads"),
    ],
)
def test_each_model_gets_what_applies_and_stays_exact_as_its_weights_change(
    family, features, tmp_path
):
    sizes = {} if family == "deepseek_v3" else SMALL
    folders = [tiny.save_model(tmp_path / str(seed), family, seed, **sizes) for seed in range(2)]
    bench = Bench(folders[0], max_batch=4, across_updates="recompute")
    if not (HAS_GPU and "moe" in family):  # in float32, experts wait for the host
        assert bench.engine.facts.where.endswith(features) and not warnings(bench)
    for version, frees in enumerate([None, False, True]):
        if version:
            bench.update(folders[version % 2], version, frees)
        for stream, length in zip("abc", (1, 62, 9), strict=True):
            bench.ask(
                stream, text(length // (1 + 9 * version) + 1, length), max_tokens=2 + length % 3
            )
            bench.take(bench.engine.step())
        bench.run()
    assert bench.error([tiny.load(folders[version % 2]) for version in range(3)]) < 1e-4


@pytest.mark.slow
@torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True)
def test_new_weights_keep_the_graphs_and_no_step_compiles_anything(tmp_path, monkeypatch):
    folder = tiny.save_model(tmp_path, "qwen3", num_hidden_layers=3, **SMALL)
    bench, captured, capture = Bench(folder, max_batch=4), [], graphs.CudaGraphs.capture
    monkeypatch.setattr(graphs.CudaGraphs, "capture", lambda *e: captured.append(1) or capture(*e))
    monkeypatch.setattr(graphs, "PREFILL_SIZES", (64,))
    with torch.compiler.set_stance("fail_on_recompile"):
        for version in (1, 2):
            for length in (20, 90):
                bench.ask(f"a{version}", text(length, version), max_tokens=3)
                bench.run()
            assert len(captured) == 2
            bench.update(folder, version, free_memory=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "feature", ["fused attention", pytest.param("CUDA graphs", marks=pytest.mark.exhaustive)]
)
def test_a_fast_path_that_is_wrong_is_left_off_and_named(feature, tmp_path, monkeypatch):
    if feature == "fused attention":  # its scores are a tenth too small
        monkeypatch.setattr(fused_attention, "log", lambda _: 0.77)
    else:  # a replay leaves the logits of the capture
        monkeypatch.setattr(graphs.CudaGraphs, "capture", lambda _, work: work() or (lambda: None))
    bench = Bench(tiny.save_model(tmp_path, **SMALL))
    assert f"without {feature}" in warnings(bench) and feature not in bench.engine.facts.where
    bench.ask("a", text(70), max_tokens=3)
    bench.run()
    assert bench.error([tiny.load(tmp_path)]) < 1e-4
