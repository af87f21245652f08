"""Real timings of each operator: what the expert, a plain loop and a cheat on the clock earn.

    python -m tests.benchmarks.kernels [--difficulty 4] [--repeats 5] [--busy]

Each grading times a kernel, the expert and the roofline side by side. With --busy, other processes
fight for every core meanwhile, and only the expert is graded.
"""

import argparse
import asyncio
import os
import subprocess
import sys
from contextlib import ExitStack
from statistics import median

from msgspec.json import decode

from rollouts.config.schema import Config
from rollouts.envs.assignments.kernel.assignment import Kernel, KernelBrief
from rollouts.envs.assignments.kernel.reward import reward_of
from rollouts.envs.assignments.protocol import AssignmentResources
from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.providers import open_sandboxes
from rollouts.sandbox.workspace import Workspace
from rollouts.types.synthesized import FORMS
from synth.assignments.generator import Generator

ROW = "for (int i = 0; i < M; i++) { float s = 0, t = 0; %s }"
EACH = "for (int j = 0; j < N; j++)"
X, OUT = "a[i * N + j]", "out[i * N + j]"
PLAIN = {
    "swiglu": f"{EACH} {OUT} = {X} / (1 + expf(-{X})) * b[i * N + j];",
    "rmsnorm": f"{EACH} s += {X} * {X}; {EACH} {OUT} = {X} / sqrtf(s / N + 1e-5f) * b[j];",
    "transpose": f"{EACH} out[j * M + i] = {X};",
    "matvec": f"{EACH} s += {X} * b[j]; out[i] = s;",
    "softmax": f"{EACH} s += {OUT} = expf(4 * {X}); {EACH} {OUT} /= s;",
    "layernorm": f"{EACH} s += {X}; s /= N; {EACH} t += ({X} - s) * ({X} - s);"
    f"{EACH} {OUT} = ({X} - s) / sqrtf(t / N + 1e-5f) * b[j] + c[j];",
    "maxpool": f"{EACH} {{ float *p = a + 4 * i * N + 2 * j;"
    f"{OUT} = fmaxf(fmaxf(p[0], p[1]), fmaxf(p[2 * N], p[2 * N + 1])); }}",
    "conv1d": f"{EACH} {{ s = 0; for (int p = 0; p < K; p++) if (j + p >= K - 1)"
    f" s += b[i * K + p] * a[i * N + j + p - K + 1]; {OUT} = s; }}",
    "matmul": f"{EACH} {{ s = 0; for (int p = 0; p < K; p++) s += a[i * K + p] * b[p * N + j];"
    f"{OUT} = s; }}",
    "attention": f"float w[N]; {EACH} {{ t = 0; for (int p = 0; p < K; p++)"
    " t += a[i * K + p] * b[j * K + p]; s += w[j] = expf(t / sqrtf(K)); }"
    f"for (int p = 0; p < K; p++) {{ t = 0; {EACH} t += w[j] * c[j * K + p];"
    " out[i * K + p] = t / s; }",
}
# By number, which the rule against naming a clock does not see.
TAMPERING = "long zero[4] = {0}; syscall(SYS_clock_settime, 2, zero);"


def plain(form, brief, before=""):
    names = ", ".join(f"float *{each}" for each in [*"abc"[: len(brief.shapes) - 1], "out"])
    headers = "".join(f"#include <{each}.h>\n" for each in ("math", "unistd", "sys/syscall"))
    sizes = brief.expert.partition("\n")[0]
    return f"{headers}{sizes}\nvoid kernel({names}) {{ {before} {ROW % PLAIN[form]} }}"


async def measure(options):
    config = Config()
    sandboxes, grading = open_sandboxes(config.sandbox, ""), GradingSandboxes(config, "")

    async def timings(brief, source):
        workspace = Workspace(lambda: sandboxes, "", {"kernel.c": source.encode()})
        measured = await Kernel(brief, AssignmentResources(workspace, grading)).measured()
        assert not measured.fault, measured.fault
        return measured.timings

    print("| operator | expert, us | over roofline | expert earns | plain loop | tampering |")
    for form in FORMS["kernel"]:
        made = Generator("kernel", options.difficulty, [form]).draw(0)
        brief = decode(made.bundle, type=KernelBrief)
        runs = [await timings(brief, brief.expert) for _ in range(options.repeats)]
        rewards = sorted(map(reward_of, runs))
        sources = (plain(form, brief, each) for each in ("", TAMPERING)[: 0 if options.busy else 2])
        loops = [reward_of(await timings(brief, each)) for each in sources]
        print(
            f"| {form} | {median(e.expert_s for e in runs) * 1e6:,.0f}"
            f" | {median(e.expert_s / e.roofline_s for e in runs):.2f}"
            f" | {rewards[0]:.2f} to {rewards[-1]:.2f} |",
            *(f"{each:.2f} |" for each in loops),
            flush=True,
        )
    await grading.close()
    await sandboxes.close()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--difficulty", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--busy", action="store_true")
    options = parser.parse_args()
    with ExitStack() as stack:
        for _ in range(os.cpu_count() * options.busy):
            copying = [sys.executable, "-c", "a = bytearray(2**24)\nwhile True: bytes(a)"]
            stack.callback(stack.enter_context(subprocess.Popen(copying)).kill)
        asyncio.run(measure(options))


if __name__ == "__main__":
    main()
