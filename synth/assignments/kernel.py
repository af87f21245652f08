"""Generates kernel tasks. Difficulty adds harder operators, larger arrays and ragged sizes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from rollouts.envs.assignments.kernel.assignment import FLAGS, TOLERANCE, KernelBrief
from rollouts.envs.assignments.kernel.reward import LEAST_HEADROOM
from rollouts.envs.assignments.programs import source_of
from synth.assignments.order import AssignmentDraft, AssignmentOrder

RAGGED_FROM = 3

_EXPERTS = Path(__file__).with_name("experts")
_PROMPT = """\
Write kernel.c: the fastest single-threaded C function that you can, with this signature.

void kernel({parameters});

The arrays are row-major float32, and the inputs are drawn from the standard normal distribution:
{shapes}

`out` must match reference.py:

{reference}
Each element's error must be within {tolerance:g} times the sum of its own size and the output's \
root mean square. The file is compiled with `cc {flags} -static -lm`. The kernel may allocate \
memory, and has no files, threads or clocks. It is called many times, always on new inputs.

A wrong kernel earns 0, one as fast as an expert's 0.5, and one at this machine's roofline 1, \
if that is {headroom:g} times as fast or more. \
Use `measure` to see where you stand. When you are done, reply without a tool call."""


class Operator(NamedTuple):
    level: int
    """The lowest difficulty at which the operator is drawn without being requested."""
    sizes: Mapping[str, tuple[int, int] | list[int]]
    """A range that grows with the difficulty, or a list to choose from."""
    arrays: Mapping[str, str]
    """The shape of each input and then of the output, written with the names in `sizes`."""
    formula: str
    flops: Callable[..., int]


_ROWS = {"M": (512, 1280), "N": (512, 1280)}
OPERATORS = {
    "swiglu": Operator(
        1, _ROWS, {"x": "M N", "y": "M N", "out": "M N"}, "F.silu(x) * y", lambda M, N: 5 * M * N
    ),
    "rmsnorm": Operator(
        1,
        _ROWS,
        {"x": "M N", "w": "N", "out": "M N"},
        "F.rms_norm(x, ({N},), w, eps=1e-5)",
        lambda M, N: 4 * M * N,
    ),
    "transpose": Operator(1, _ROWS, {"x": "M N", "out": "N M"}, "x.T", lambda M, N: 0),
    "matvec": Operator(
        1,
        {"M": (768, 1536), "N": (768, 1536)},
        {"a": "M N", "x": "N", "out": "M"},
        "a @ x",
        lambda M, N: 2 * M * N,
    ),
    "softmax": Operator(
        2, _ROWS, {"x": "M N", "out": "M N"}, "F.softmax(x * 4, dim=1)", lambda M, N: 5 * M * N
    ),
    "layernorm": Operator(
        2,
        _ROWS,
        {"x": "M N", "w": "N", "b": "N", "out": "M N"},
        "F.layer_norm(x, ({N},), w, b, eps=1e-5)",
        lambda M, N: 7 * M * N,
    ),
    "maxpool": Operator(
        2,
        {"M": (256, 640), "N": (256, 640), "K": [2]},
        {"x": "M K N K", "out": "M N"},
        "x.amax(dim=(1, 3))",
        lambda M, N, K: 3 * M * N,
    ),
    "conv1d": Operator(
        3,
        _ROWS | {"K": [4, 7, 15, 31]},
        {"x": "M N", "w": "M K", "out": "M N"},
        "F.conv1d(F.pad(x, ({K} - 1, 0)), w[:, None], groups={M})",
        lambda M, N, K: 2 * M * N * K,
    ),
    "matmul": Operator(
        3,
        dict.fromkeys("MNK", (128, 512)),
        {"a": "M K", "b": "K N", "out": "M N"},
        "a @ b",
        lambda M, N, K: 2 * M * N * K,
    ),
    "attention": Operator(
        4,
        {"M": (192, 576), "N": (192, 576), "K": [32, 48, 64, 128]},
        {"q": "M K", "k": "N K", "v": "N K", "out": "M K"},
        "F.softmax(q @ k.T / {K} ** 0.5, dim=1) @ v",
        lambda M, N, K: 4 * M * N * K,
    ),
}


def write_kernel(order: AssignmentOrder) -> AssignmentDraft:
    operator = OPERATORS[order.form]
    sizes = {name: _size(order, each) for name, each in operator.sizes.items()}
    shapes = {name: [sizes[e] for e in shape.split()] for name, shape in operator.arrays.items()}
    *inputs, _ = shapes
    reference = (
        f"import torch.nn.functional as F\n\n\ndef reference({', '.join(inputs)}):\n"
        f"    return {operator.formula.format(**sizes)}\n"
    )
    constants = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    sources = (source_of(_EXPERTS / each) for each in ("vectors.h", f"{order.form}.c"))
    brief = KernelBrief(
        files={"reference.py": reference},
        shapes=list(shapes.values()),
        flops=operator.flops(**sizes),
        reference=reference,
        expert="\n".join([f"enum {{ {constants} }};", *sources]),
    )
    prompt = _PROMPT.format(
        parameters=", ".join([*(f"const float *{each}" for each in inputs), "float *out"]),
        shapes="\n".join(f"- {name}: {shape}" for name, shape in shapes.items()),
        reference=reference,
        tolerance=TOLERANCE,
        flags=FLAGS,
        headroom=LEAST_HEADROOM,
    )
    return AssignmentDraft(prompt, brief)


def _size(order: AssignmentOrder, choices: tuple[int, int] | list[int]) -> int:
    if isinstance(choices, list):
        return order.rng.choice(choices)
    low, high = choices
    least = low + (high - low) * (order.difficulty - 1) // 12
    size = order.rng.randrange(least, least + (high - low) * 2 // 3)
    return size if order.difficulty >= RAGGED_FROM else size // 16 * 16
