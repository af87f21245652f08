"""Models with recurrent layers beside attention, whose prefixes have a state as well as KV."""

import subprocess
import sys

import pytest

from rollouts.inference.kv.external import TieredPool
from rollouts.inference.protocol import HandOver
from tests import tiny
from tests.inference.bench import Bench
from tests.inference.streams import text


@pytest.fixture(scope="module", params=tiny.HYBRIDS)
def hybrid(request, tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp(request.param), request.param)


def test_paused_written_to_disk_and_restored_at_every_token_it_is_an_unbroken_run(hybrid, tmp_path):
    whole, broken = Bench(hybrid), Bench(hybrid, pool=TieredPool(0, 10**7, tmp_path))
    for turn in range(2):
        for bench in (whole, broken):
            bench.ask("a", text(13, turn), max_tokens=8)
        whole.run()
        while broken.engine.busy:
            broken.take(broken.engine.step())
            broken.update(hybrid, 0)
            assert any(tmp_path.iterdir())
    assert broken.context == whole.context
    assert broken.kv.restored_bytes > 0 == broken.kv.recomputed_tokens
    assert broken.error([tiny.load(hybrid)]) < 1e-4


@pytest.mark.parametrize("length", [17, 600])
def test_siblings_start_from_copies_of_their_prompt_s_state(hybrid, length):
    bench = Bench(hybrid)
    for streams in ("abc", "d"):  # the last begins after the others have gone on from it
        for stream in streams:
            bench.ask(stream, text(length))
        bench.run()
    assert bench.kv.hit_tokens == 3 * (length - 1)
    assert bench.error([tiny.load(hybrid)]) < 1e-4


def test_kv_without_its_state_is_no_hit(hybrid):
    bench = Bench(hybrid)
    for stream, context in (("a", text(60)), ("b", text(40) + text(20, seed=1))):
        bench.ask(stream, context)
        bench.run()
    assert bench.kv.hit_tokens == 0
    assert bench.error([tiny.load(hybrid)]) < 1e-4


def test_a_state_moves_to_another_engine(hybrid):
    first = Bench(hybrid)
    first.ask("a", text(40))
    first.run()
    first.engine.accept(HandOver("a"))
    second = Bench(hybrid, pool=first.pool)
    second.ask("a", first.context["a"] + text(3))
    second.run()
    assert second.kv.hit_tokens == 45
    assert second.error([tiny.load(hybrid)]) < 1e-4


WITH_A_STAND_IN_FOR_FLA = """
import sys
from pathlib import Path
from types import SimpleNamespace
from transformers.integrations import hub_kernels
from tests.inference.bench import Bench

class Kernels:
    def __getattr__(self, name):
        def kernel(query, key, value, initial_state=None):
            print(name)
            state = query.new_zeros(len(query), *value.shape[2:], value.shape[3])
            return value, state
        return kernel

hub_kernels._PACKAGE_SUPPORTED_DEVICES["fla"] = ("cpu", "cuda")
sys.modules["fla"] = SimpleNamespace(ops=SimpleNamespace(kda=Kernels(), gated_delta_rule=Kernels()))
bench = Bench(Path(sys.argv[1]))
print("started")
bench.ask("a", [2, 3, 4, 5])
bench.run()
"""


def test_the_engine_reaches_flash_linear_attention_s_kernels_through_transformers(hybrid):
    command = [sys.executable, "-c", WITH_A_STAND_IN_FOR_FLA, hybrid]
    called = set(subprocess.check_output(command, text=True).partition("started")[2].split())
    rule = "kda" if "kimi" in hybrid.name else "gated_delta_rule"
    assert called == {f"chunk_{rule}", f"fused_recurrent_{rule}"}
