from statistics import median

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from rollouts.base.errors import InputError
from rollouts.inference.embedded import reading_attention
from rollouts.inference.embedded.paged_attention import PagedAttention
from rollouts.inference.embedded.probe import probed
from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.kv.device import DevicePool
from rollouts.inference.kv.external import TieredPool
from rollouts.inference.kv.keys import BLOCK_TOKENS, extend_chain, root_key
from rollouts.inference.protocol import Forget, HandOver, Rerank
from rollouts.models.loading import best_device, load_model
from tests import tiny
from tests.inference.bench import Bench
from tests.inference.kv.test_prefixes import LateStream
from tests.inference.streams import text


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("newer"), seed=1)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_log_probabilities_are_those_of_a_plain_forward_pass(family, tmp_path, monkeypatch):
    monkeypatch.setattr(reading_attention, "MIN_TILED_WORK", 2**19)  # the long spans are tiled
    bench = Bench(tiny.save_model(tmp_path, family))
    for turn in range(2):
        for stream, length in zip("abcde", (1, 63, 64, 129, 600), strict=True):
            bench.ask(stream, text(length // (1 + 9 * turn), length), temperature=0.7)
        bench.run()
    assert bench.error([tiny.load(tmp_path)], temperature=0.7) < 1e-4


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_in_bfloat16_they_are_close_to_those(family, tmp_path):
    bench = Bench(tiny.save_model(tmp_path, family), dtype="bfloat16")
    for turn in range(2):
        bench.ask("a", text(40, turn), max_tokens=20)
        bench.run()
        bench.update(tmp_path, 0)
    assert 1e-4 < median(bench.gaps("a", tiny.load(tmp_path), 0)) < 0.08


def test_a_bfloat16_model_with_large_keys_keeps_its_attention_weights_in_decoding(model):
    device = best_device()
    shape = probed(load_model(model, device, torch.bfloat16))[1].shape()
    pool = DevicePool(shape, shape.block_bytes, device)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, shape.heads, 40, shape.width, device=device).bfloat16()
    query[..., 0] = key[..., 0] = 12  # as in Qwen2.5: every score is large, and they differ little
    for rows in (slice(0, 39), slice(39, 40)):
        attention = PagedAttention(pool, [TokenSpan(range(40)[rows], rows.start, [0], ())])
        found = attention(0, query[:, :, rows], key[:, :, rows], value[:, :, rows], None, None)
    exact = scaled_dot_product_attention(query[:, :, -1:].float(), key.float(), value.float())
    assert (found.flatten() - exact.flatten()).abs().max() < 0.015


@pytest.mark.parametrize(
    ("family", "changes", "name"),
    [
        ("gemma2", {}, "Gemma2ForCausalLM.*soft-capped"),
        ("mamba", {}, "MambaForCausalLM"),
        ("bloom", {}, "BloomForCausalLM"),
    ],
)
def test_a_model_that_it_would_get_wrong_is_refused_by_name(family, changes, name, tmp_path):
    with pytest.raises(InputError, match=name):
        Bench(tiny.save_model(tmp_path, family, **changes))


def test_samples_follow_the_distribution(model):
    bench, prompt = Bench(model), text(3)
    for seed in range(2000):
        bench.ask(f"s{seed}", prompt, max_tokens=1, seed=seed, temperature=0.5)
    bench.run()
    counts = torch.tensor([context[-1] for context in bench.context.values()]).bincount(
        minlength=258
    )
    expected = (tiny.load(model)(torch.tensor([prompt])).logits[0, -1] / 0.5).softmax(-1)
    assert (counts / 2000 - expected).abs().max() < 0.03 < expected.max() / 2


@pytest.mark.parametrize("length", [5, 64, 65, 700])
def test_a_group_s_prompt_is_prefilled_once(model, length):
    bench = Bench(model)
    for stream in "abcd":
        bench.ask(stream, text(length))
    bench.run()
    assert bench.kv.hit_tokens == 3 * (length - 1)  # each reads the last token, for its logits
    assert len({tuple(context) for context in bench.context.values()}) == 4


def test_the_pool_is_asked_only_about_what_the_device_lacks(model, monkeypatch):
    bench, asked = Bench(model), []
    monkeypatch.setattr(
        bench.pool, "holds", lambda keys, holds=bench.pool.holds: asked.append(keys) or holds(keys)
    )

    def turn(streams, tokens):
        asked.clear()
        for stream in streams:
            bench.ask(stream, tokens)
        bench.run()
        return len(asked)

    assert turn("abcd", text(150)) == 2  # about the first one's full blocks, and its last block
    assert [turn("abcd", text(length, seed=length)) for length in (1, 30, 200)] == [0, 0, 0]
    bench.update(model, 1)
    assert turn("a", text(5)) and bench.kv.restored_bytes and not bench.kv.recomputed_tokens


@pytest.mark.parametrize("across_updates", ["keep", "recompute"])
def test_a_pause_at_every_token_and_other_company_change_no_sample(model, across_updates):
    alone = Bench(model)
    alone.ask("a", text(20), max_tokens=30)
    alone.run()
    paused = Bench(model, across_updates=across_updates)
    paused.ask("a", text(20), max_tokens=30)
    paused.ask("b", text(9, seed=1), max_tokens=30)
    turn = paused.engine._batcher.turns["a"]
    for version in range(1, 31):
        while turn.length < 20 + version:  # on a GPU, a step may only wait for KV to come back
            paused.take(paused.engine.step())
        paused.update(model, version)
    assert paused.context["a"] == alone.context["a"]
    assert paused.versions("a") == list(range(30))


def test_a_stop_token_ends_the_turn_and_is_kept(model):
    free, stopped = Bench(model), Bench(model)
    free.ask("a", text(4))
    free.run()
    stopped.ask("a", text(4), stop_ids=frozenset([free.context["a"][6]]))
    stopped.run()
    assert stopped.context["a"] == free.context["a"][:7]


@pytest.mark.parametrize("tokens", [256, 4096])
def test_launching_a_step_before_the_last_is_read_changes_no_sample(model, tokens):
    plain, ahead = Bench(model), Bench(model, tokens).run_ahead()
    plain.engine._runs_ahead = False
    for bench in (plain, ahead):
        for turn in range(3):
            for rank, stream in enumerate("abcde"):
                stop_ids = STOPS if rank % 2 else frozenset()
                observation = text(50 if not turn else 2, rank)
                bench.ask(stream, observation, 9 + rank, rank=(rank,), stop_ids=stop_ids)
            bench.run()
    assert ahead.context == plain.context and sorted(ahead.finished) == sorted("abcde" * 3)
    assert ahead.context["b"][-1] in STOPS and not ahead.kv.recomputed_tokens
    assert bool(ahead.engine.measure(0).report.preemptions) == (tokens == 256)
    assert ahead.error([tiny.load(model)]) < 1e-4


def test_an_unread_token_goes_to_its_own_turn_and_version_or_to_none(model, newer):
    bench = Bench(model, across_updates="recompute").run_ahead()
    for stream in "abc":
        bench.ask(stream, text(9, ord(stream)), max_tokens=4)
    assert not bench.engine.step() and not bench.engine.flush()
    bench.engine.accept(Forget("a"))
    bench.ask("a", text(3), max_tokens=1)
    bench.take(bench.engine.accept(HandOver("b")))
    bench.take(bench.engine.step())
    bench.update(newer, 1, free_memory=False)
    bench.run()
    assert [bench.versions(each) for each in "abc"] == [[0], [0], [0, 0, 1, 1]]
    assert bench.error([tiny.load(model), tiny.load(newer)]) < 1e-4


def test_idle_kv_is_written_back_only_when_its_room_is_needed_and_then_restored(model):
    bench = Bench(model, tokens=128)
    bench.ask("a", text(70))
    bench.run()
    assert bench.kv.written_back_bytes == 0
    bench.ask("b", text(110, seed=1))
    bench.run()
    bench.engine.accept(Forget("b"))
    bench.ask("a", text(5))
    bench.run()
    assert bench.kv.restored_bytes == bench.kv.written_back_bytes == 128 * tiny.TOKEN_BYTES
    assert (bench.kv.hit_tokens, bench.kv.recomputed_tokens) == (75, 0)
    assert bench.error([tiny.load(model)]) < 1e-4


@pytest.mark.parametrize("harm", ["damaged", "missing"])
def test_a_bad_file_costs_a_recompute_from_its_block_on(model, tmp_path, harm):
    bench = Bench(model, pool=TieredPool(0, 10**6, tmp_path))
    bench.ask("a", text(200))
    bench.run()
    bench.engine.pause(free_memory=True)
    extend_chain(chain := [root_key(0, bench.engine._pool.shape.is_fused)], bench.context["a"], 3)
    file = tmp_path / chain[3].hex()
    file.write_bytes(file.read_bytes()[::-1]) if harm == "damaged" else file.unlink()
    bench.update(model, 1)
    bench.ask("a", text(3))
    bench.run()
    assert (bench.kv.hit_tokens, bench.kv.recomputed_tokens) == (128, 77)
    assert bench.error([tiny.load(model)] * 2) < 1e-4


def teach(rates, prefill_s, copy_s):
    """For a block. The engine believes the best that it has seen, and nothing real is so fast."""
    for _ in range(3):
        rates.note_prefill(BLOCK_TOKENS, prefill_s)
        rates.shared_byte.note(copy_s, BLOCK_TOKENS * tiny.TOKEN_BYTES)
        rates.message.note(0)


@pytest.mark.parametrize(
    ("restore", "at_writing", "at_reading", "written", "restored"),
    [
        ("cheaper", 2e-12, 2e-12, True, True),
        ("cheaper", 5e-13, 5e-13, False, False),
        ("cheaper", 2e-12, 5e-13, True, False),
        ("always", 5e-13, 5e-13, True, True),
    ],
)
def test_kv_goes_out_and_comes_back_only_where_that_beats_a_prefill(
    model, restore, at_writing, at_reading, written, restored
):
    bench = Bench(model, restore=restore)
    bench.ask("a", text(200))
    bench.run()
    teach(bench.engine._cache.rates, at_writing, 1e-12)
    bench.update(model, 0)
    teach(bench.engine._cache.rates, at_reading, 1e-12)
    bench.ask("a", text(3))
    bench.run()
    assert (bench.kv.written_back_bytes > 0, bench.kv.restored_bytes > 0) == (written, restored)
    assert bench.kv.recomputed_tokens == 205 * (not restored)
    assert bench.error([tiny.load(model)]) < 1e-4


def test_other_turns_go_on_while_one_waits_for_its_kv(model):
    bench = Bench(model)
    bench.ask("a", text(200))
    bench.run()
    bench.update(model, 0)
    bench.engine._pool._stream = LateStream()
    bench.ask("a", text(3), rank=(0,))
    bench.ask("b", text(9, seed=1), rank=(1,))
    bench.run()
    assert bench.finished == ["a", "b", "a"] and not bench.kv.recomputed_tokens
    assert bench.error([tiny.load(model)]) < 1e-4


def test_a_pool_that_takes_another_s_place_is_used_and_the_old_one_s_slots_are_not(model, tmp_path):
    bench = Bench(model)
    for turn in range(3):
        bench.ask("a", text(70, turn))
        bench.run()
        bench.update(model, 0)
        if not turn:
            bench.engine.use_pool(TieredPool(2**20, 0, tmp_path))
    assert bench.kv.recomputed_tokens == 75 and bench.kv.restored_bytes > 0
    assert bench.error([tiny.load(model)]) < 1e-4


def test_with_no_pool_nothing_is_written_back(model):
    bench = Bench(model, host_bytes=0, disk_bytes=0)
    for version in range(2):
        bench.ask("a", text(100))
        bench.run()
        bench.update(model, version)
    assert bench.kv.recomputed_tokens > 100
    assert bench.kv.written_back_bytes == 0


def test_kv_is_read_before_a_tool_call_returns_and_before_a_carried_turn_resumes(model):
    bench = Bench(model, tokens=128)
    for stream in "ab":
        bench.ask(stream, text(100, ord(stream)))
        bench.run()
    bench.engine.prefetch()
    bench.ask("a", text(3))
    bench.take(bench.engine.step())
    assert bench.kv.prefetched_bytes == bench.kv.restored_bytes > 0

    bench = Bench(model)
    bench.ask("a", text(100))
    bench.take(bench.engine.step())
    bench.update(model, 1)
    bench.engine.prefetch()  # as an idle engine does, at any moment
    bench.run()
    assert bench.kv.prefetched_bytes == bench.kv.restored_bytes == 128 * tiny.TOKEN_BYTES


def test_a_prefix_outlives_its_engine(model):
    first = Bench(model)
    first.ask("a", text(40))
    first.run()
    first.engine.pause(free_memory=True)
    second = Bench(model, pool=first.pool)
    second.ask("a", first.context["a"] + text(3))
    second.run()
    assert second.kv.hit_tokens == 45
    assert second.error([tiny.load(model)]) < 1e-4


def test_a_handed_over_turn_goes_on_at_another_engine_from_its_kv(model):
    whole, first = Bench(model), Bench(model)
    second = Bench(model, pool=first.pool)
    for bench in (whole, first):
        bench.ask("a", text(40), max_tokens=10)
    whole.run()
    for _ in range(4):
        first.take(first.engine.step())
    [reply] = first.engine.accept(HandOver("a"))
    assert reply.handed_over and not first.engine.busy
    second.ask("a", [*text(40), *reply.token_ids], max_tokens=6)
    second.run()
    assert second.context == whole.context
    assert second.kv.hit_tokens == 43


def test_an_engine_reports_who_waits_and_counts_the_work_of_its_steps(model):
    bench = Bench(model, max_batch=1)
    for rank, stream in enumerate("abc"):
        bench.ask(stream, text(20, rank), max_tokens=3, rank=(rank,))
    bench.take(bench.engine.step())
    report = bench.engine.measure(7).report
    assert (report.engine, report.queued, report.free_tokens) == (7, (ord("c"), ord("b")), 0)
    bench.run()
    report = bench.engine.measure(7).report
    assert (report.sampled_tokens, report.queued, report.free_tokens) == (9, (), 4096)
    assert 0 < report.queued_s < report.request_s
    assert bench.engine.measure(7).step_times.products[:4] == [9, 6, 3 * (21 + 22), 60]


def test_a_finished_trajectory_leaves_the_external_pool(model):
    bench = Bench(model)
    bench.ask("a", text(40))
    bench.run()
    bench.update(model, 1)
    bench.engine.accept(Forget("a"))
    bench.ask("a", text(3))
    bench.run()
    assert bench.kv.written_back_bytes > 0 == bench.kv.restored_bytes


def test_recompute_is_exact_across_an_update_and_writes_nothing_back(model, newer):
    bench = Bench(model, across_updates="recompute")
    bench.ask("a", text(40))
    bench.take(bench.engine.step())
    bench.update(newer, 1)
    bench.run()
    assert bench.error([tiny.load(model), tiny.load(newer)]) < 1e-4
    assert (bench.kv.recomputed_tokens, bench.kv.written_back_bytes) == (40, 0)


def test_keep_goes_on_from_old_kv_until_max_age(model, newer):
    bench = Bench(model, max_age=2)
    bench.ask("a", text(40))
    bench.take(bench.engine.step())
    bench.update(newer, 1)
    bench.take(bench.engine.step())
    assert (bench.kv.hit_tokens, bench.kv.recomputed_tokens) == (40, 0)
    bench.update(newer, 2)
    bench.run()
    assert (bench.kv.hit_tokens, bench.kv.recomputed_tokens) == (40, 41)


@pytest.mark.parametrize("free_memory", [True, False])
def test_a_new_group_never_starts_from_old_kv(model, newer, free_memory):
    bench = Bench(model)
    bench.ask("a", text(40))
    bench.run()
    bench.ask("b", text(40))  # queued before the update, and first sampled after it
    bench.update(newer, 1, free_memory)
    bench.run()
    assert bench.kv.hit_tokens == 0
    assert bench.error([tiny.load(model), tiny.load(newer)]) < 1e-4


def test_better_ranks_are_sampled_first(model):
    bench = Bench(model, max_batch=1)
    for rank, stream in enumerate("abc"):
        bench.ask(stream, text(5, rank), rank=(rank,))
    bench.take(bench.engine.step())
    bench.engine.accept(Rerank("c", (-1,)))
    bench.run()
    assert bench.finished == ["c", "a", "b"]


def test_no_tensor_is_made_on_a_device_of_torch_s_choosing(model):
    bench = Bench(model, tokens=256)
    with torch.device("meta"):  # where such a tensor would now go, and fail to mix with the rest
        for stream, length in zip("aba", (20, 200, 20), strict=True):
            bench.ask(stream, text(length, ord(stream)))
            bench.run()
    assert bench.kv.restored_bytes > 0
    assert bench.error([tiny.load(model)]) < 1e-4


STOPS = frozenset(range(0, tiny.VOCABULARY, 5))
MOVES = st.tuples(st.sampled_from("abcd"), st.integers(1, 80), st.integers(1, 9), st.integers(0, 4))


@settings(max_examples=settings().max_examples // 2)
@given(
    moves=st.lists(MOVES, min_size=4, max_size=16),
    host_blocks=st.sampled_from([0, 3, 100]),
    max_batch=st.sampled_from([2, 64]),
    runs_ahead=st.booleans(),
)
def test_no_pressure_on_the_pools_changes_a_log_probability(
    model, moves, host_blocks, max_batch, runs_ahead
):
    host_bytes = host_blocks * BLOCK_TOKENS * tiny.TOKEN_BYTES
    bench, asked = Bench(model, 256, max_batch, host_bytes=host_bytes), []
    if runs_ahead:
        bench.run_ahead()
    for stream, length, max_tokens, steps in moves:
        idle = asked.count(stream) == bench.finished.count(stream)
        if idle and len(bench.context[stream]) + length + max_tokens <= 256:
            # The streams' prefixes overlap.
            bench.ask(stream, text(length), max_tokens, rank=(steps,), stop_ids=STOPS)
            asked.append(stream)
        for _ in range(steps):
            bench.take(bench.engine.step())
        if steps == 4:
            bench.update(model, 0)
    bench.run()
    assert sorted(bench.finished) == sorted(asked)
    assert bench.error([tiny.load(model)]) < 1e-4
