"""Compiles the launches that `FusedAttention` makes for sm_90, with no GPU, and describes them."""

import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from rollouts.inference.embedded.fused_attention import FusedAttention, tiling_for
from rollouts.inference.embedded.step_inputs import Padding, StepInputs
from rollouts.inference.kv.device import DevicePool, KvShape

TARGET, CPU = GPUTarget("cuda", 90, 32), torch.device("cpu")
SHAPES = [(16, 8, 128, None), (14, 2, 64, 4096), (8, 4, 256, 1024)]
"""Qwen3-1.7B's heads, seven to a group, and Gemma 3's."""
BUILT = []


def build(kernel, *arguments, grid, warmup, **options):
    """As Triton does for a launch, so that arguments are specialized in the same way."""
    backend = make_backend(TARGET)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)
    settings, *source = kernel._pack_args(backend, options, *bound(*arguments, **options))
    compiled = triton.compile(ASTSource(kernel, *source), TARGET, settings.__dict__)
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    registers, stack = map(int, re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups())
    code = compiled.asm["ptx"]
    BUILT.append(
        {"kernel": kernel.__name__, "shared_bytes": compiled.metadata.shared}
        | {"registers": registers, "spilled_bytes": stack, "loads_ahead": "cp.async" in code}
        | {"has_wgmma": "wgmma" in code, "has_mma": "mma." in code}
    )


def main():
    JITFunction.run = build
    for heads, kv_heads, width, window in SHAPES:
        shape = KvShape((0,), kv_heads, width, torch.bfloat16, {}, True)
        tiling = tiling_for(shape, heads, (window,), CPU)
        inputs = StepInputs(Padding(128, 64, True), tiling, 64, CPU)
        own = [torch.empty(1, 128, e, width).bfloat16() for e in (heads, kv_heads, kv_heads)]
        attention = FusedAttention(DevicePool(shape, shape.block_bytes, CPU), inputs)
        attention(0, *(each.transpose(1, 2) for each in own), None, window)
    print(json.dumps(BUILT))


if __name__ == "__main__":
    main()
