"""The fused attention kernels: run against plain attention, and compiled for an H100."""

import json
import os
import subprocess
import sys
from random import Random

import pytest
import torch

from rollouts.inference.embedded.fused_attention import FusedAttention, tiling_for
from rollouts.inference.embedded.graphs import exact_size, padded_size
from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.embedded.step_inputs import Padding, StepInputs, Tile, Tiling
from rollouts.inference.kv.device import DevicePool, KvShape
from rollouts.inference.kv.keys import blocks_for
from rollouts.models.loading import best_device
from tests.project import ROOT

DEVICE = best_device()
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter's is wrong


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "window", "dtype", "splits"),
    [
        (4, 2, 32, None, torch.float32, 1),
        (2, 1, 128, None, HALF, 40),  # more parts than `combine` takes at once
        (7, 1, 24, None, torch.float32, 7),
        (2, 2, 16, 1, torch.float32, 3),
        (6, 2, 16, 64, torch.float32, 5),
        (20, 1, 16, 150, HALF, 9),
    ],
)
def test_they_give_plain_attention_and_padding_changes_nothing(
    heads, kv_heads, width, window, dtype, splits
):
    torch.manual_seed(0)
    steps = [
        [(0, 1), (0, 63), (0, 128), (0, 300 if heads > 2 else 1200)],
        [(1, 2), (63, 64), (128, 131), None],
        [(2, 3), (64, 65), None, (300, 301) if heads > 2 else (1200, 1201)],
    ]
    length, shape = steps[2][3][1], KvShape((3, 5), kv_heads, width, dtype, {}, True)
    count = blocks_for(length)
    blocks = Random(0).sample(range(4 * count), 4 * count)
    pool = DevicePool(shape, len(blocks) * shape.block_bytes, DEVICE)
    pool.kv.fill_(torch.nan)
    tensors = [torch.randn(4, e, length, width).to(DEVICE, dtype) for e in (heads, *[kv_heads] * 2)]
    query, key, value = (e.double().repeat_interleave(heads // e.shape[1], 1) for e in tensors)
    distance = (places := torch.arange(length, device=DEVICE))[:, None] - places
    hidden = (distance < 0) | (distance >= (window or length))
    exact = (query @ key.mT * 0.2).masked_fill(hidden, -torch.inf).softmax(-1) @ value
    tiling = tiling_for(shape, heads, (window,), DEVICE)._replace(splits=splits)
    for step in steps:
        parts = [(n, *each) for n, each in enumerate(step) if each]
        spans = [TokenSpan(range(a, z), a, blocks[n * count :][:count], ()) for n, a, z in parts]
        size = exact_size(spans)
        inputs = StepInputs(padded_size(size, 6), tiling, len(blocks), DEVICE)
        inputs.fill(spans)
        *own, expected = (
            torch.cat([each[n, :, a:z] for n, a, z in parts], 1)[None] for each in (*tensors, exact)
        )
        padding = (0, 0, 0, inputs.padding.tokens - size.tokens)
        own = [torch.nn.functional.pad(each, padding, value=torch.nan) for each in own]
        found = FusedAttention(pool, inputs)(5, *own, 0.2, window)[0]
        tolerance = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}[dtype]
        assert (found[: size.tokens] - expected[0].transpose(0, 1)).abs().max() < tolerance
        assert padding[3] and not found[size.tokens :].any()
    assert pool.kv[:, 0].isnan().all()
    assert (~pool.kv[:, 1].isnan()).sum() == (3 + 65 + 131 + length) * 2 * kv_heads * width


def test_one_long_context_among_short_ones_is_split_into_parts_of_their_size():
    spans = [TokenSpan([0], e - 1, range(blocks_for(e)), ()) for e in [131_072, *[1024] * 63]]
    inputs = StepInputs(exact_size(spans), Tiling((None,), 64, 132), 4000, DEVICE)
    inputs.fill(spans)
    tiles = [Tile(*each) for each in inputs.splits[None].view(-1, 6).tolist() if each[1]]
    sizes = [each.end_block - each.first_block for each in tiles]
    assert (sum(sizes), max(sizes)) == (2048 + 63 * 16, 24)


def test_steps_are_padded_to_a_few_sizes_and_by_little():
    decoding = [padded_size(Padding(n, n, False), 256).tokens for n in range(1, 257)]
    assert sorted(set(decoding)) == [2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 224, 256]
    assert all(n <= size <= 2 * n for n, size in enumerate(decoding, 1))
    assert padded_size(Padding(70, 9, True), 256) == Padding(128, 128, True)
    assert padded_size(Padding(2048, 9, True), 256) == Padding(2048, 256, True)
    assert padded_size(Padding(2049, 9, True), 256) is None


def test_they_compile_for_an_h100_onto_its_tensor_cores_within_its_memory():
    variables = {name: each for name, each in os.environ.items() if name != "TRITON_INTERPRET"}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "tests.inference.compile_kernels"]
    built = json.loads(subprocess.check_output(command, cwd=ROOT, env=variables))
    assert [each["kernel"] for each in built] == ["store", "attend", "combine", "attend"] * 3
    assert max(each["shared_bytes"] for each in built) <= 227 * 1024
    _, decoding, _, prefill = built[:4]
    assert prefill["has_wgmma"] and decoding["has_mma"]
    assert prefill["loads_ahead"] and decoding["loads_ahead"]
    assert not any(each["spilled_bytes"] for each in built[:4])
