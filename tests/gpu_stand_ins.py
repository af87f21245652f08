"""What lets a CPU take a GPU's paths. With a GPU, the fixtures change nothing.

Triton's interpreter runs the kernels. A CUDA graph's stand-in records operations with the very
tensors that they had, and replays those with no Python in between, as a graph does. That of
FlashAttention follows the kernel's documented conventions, behind torch's own schema for it.
"""

from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from rollouts.inference.embedded import graphs
from rollouts.models import fusion

HAS_GPU = torch.cuda.is_available()
WAITS = ("_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal", "unique", "lift_fresh")


class Recorder(TorchDispatchMode):
    current = None

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.__name__.partition(".")[0] in WAITS:
            raise RuntimeError(f"{operation} makes the host wait")
        results = operation(*arguments, **options or {})
        given = {
            e.untyped_storage().data_ptr() for e in tree_leaves(arguments) if torch.is_tensor(e)
        }

        def again():
            fresh = operation(*arguments, **options or {})
            for old, new in zip(tree_leaves(results), tree_leaves(fresh), strict=True):
                if torch.is_tensor(old) and old.untyped_storage().data_ptr() not in given:
                    old.copy_(new)

        self.steps.append(again)
        return results


class RecordedGraphs:
    captures = 0

    def capture(self, work):
        RecordedGraphs.captures += 1
        recorder = Recorder.current = Recorder()
        try:
            with recorder, torch.compiler.set_stance("force_eager"):
                work()
        finally:
            Recorder.current = None
        return lambda: [step() for step in recorder.steps]

    require_no_sync = capture


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    if HAS_GPU:
        yield
        return
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def launch(kernel, *arguments, **options):
        if Recorder.current:
            Recorder.current.steps.append(lambda: run(kernel, *arguments, **options))
        with _disable_current_modes():
            run(kernel, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    monkeypatch.setattr(graphs, "CudaGraphs", RecordedGraphs)
    monkeypatch.setattr(fusion, "BACKEND", "aot_eager")
    monkeypatch.setattr("rollouts.models.onednn.torch.backends.mkldnn.is_available", lambda: False)
    fusion.FUSED_DEVICES.add("cpu")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        yield
    fusion.FUSED_DEVICES.remove("cpu")
    torch.compiler.reset()


def _sequences(query, key, value, starts, longest, options):
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    assert key.shape == value.shape and not key.shape[2] % 8 and query.stride(2) == 1
    for each, most, tensor in zip(starts, longest, (query, key), strict=True):
        assert each.dtype == torch.int32 and (each[-1], each.diff().max()) == (len(tensor), most)
    for rows, keys in zip(*(pairwise(each.tolist()) for each in starts), strict=True):
        rows, keys, left = slice(*rows), slice(*keys), options["window_size_left"]
        q, k, v = (
            e.float().repeat_interleave(query.shape[1] // e.shape[1], 1).transpose(0, 1)
            for e in (query[rows], key[keys], value[keys])
        )
        distance = (places := torch.arange(k.shape[1]))[-q.shape[1] :, None] - places
        hidden = (distance < 0) | (distance > (left if left >= 0 else len(places)))
        yield rows, keys, q, k, v, (q @ k.mT * options["scale"]).masked_fill(hidden, -torch.inf)


def flash_forward(query, key, value, *rest, **options):
    assert rest[4:] == (0.0, True, False)
    parts = list(_sequences(query, key, value, rest[:2], rest[2:4], options))
    output = torch.cat([scores.softmax(-1) @ v for *_, v, scores in parts], 1).transpose(0, 1)
    log_mass = torch.cat([scores.logsumexp(-1) for *_, scores in parts], 1)
    return output.bfloat16().contiguous(), log_mass, *(torch.empty(0) for _ in range(3))


def flash_backward(d_output, query, key, value, output, log_mass, *rest, **options):
    d_query, d_key, d_value = map(torch.empty_like, (query, key, value))
    for rows, keys, q, k, v, scores in _sequences(query, key, value, rest[:2], rest[2:4], options):
        weights = (scores - log_mass[:, rows, None]).exp()
        d_out, out = (each[rows].float().transpose(0, 1) for each in (d_output, output))
        d_scores = weights * (d_out @ v.mT - (d_out * out).sum(-1, True)) * options["scale"]
        d_query[rows] = (d_scores @ k).transpose(0, 1)
        for target, each in ((d_key, d_scores.mT @ q), (d_value, weights.mT @ d_out)):
            target[keys] = each.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return d_query, d_key, d_value
