"""Every figure for one GPU, and the tests that need one, in parts of a few minutes each.

    python -m tests.benchmarks.gpu [PART...] [--episodes FILE] [--folder DIR] [--rehearse]

Each part is a process of its own, so none inherits another's memory. Models have random weights.
--rehearse shrinks everything so that a CPU can check the commands: its figures mean nothing.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

TESTS = {
    "test-kernels": "tests/inference/test_kernels.py tests/inference/test_fused.py",
    "test-engine": "tests/inference/test_embedded.py tests/inference/test_hybrids.py"
    " tests/inference/kv",
    "test-trainer": "tests/trainer --ignore=tests/trainer/test_ranks.py",
}
MEASURES = {
    **dict.fromkeys(["engine", "large"], "sampling"),
    **dict.fromkeys(["trainer", "long"], "training"),
    **dict.fromkeys(["run", "run-k3", "run-sync"], "runs"),
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(TESTS | MEASURES)}")
    parser.add_argument("--episodes", type=Path, help="a workload file, for the whole runs")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "gpu-figures"))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - (TESTS | MEASURES).keys():
        parser.error(f"there is no part {min(unknown)}")
    if options.here:
        from tests.benchmarks.gpu import runs, sampling, training
        from tests.benchmarks.gpu.rig import Rig

        [part] = options.parts
        module = {"sampling": sampling, "training": training, "runs": runs}[MEASURES[part]]
        name, _, policy = part.partition("-")
        partial(getattr(module, name), *filter(None, [policy]))(rig=Rig(options))
        return
    flags = [each for each in sys.argv[1:] if each not in options.parts]
    failed = []
    for part in options.parts or TESTS | MEASURES:
        print(f"\n{part}", flush=True)
        words = [__package__, part, "--here", *flags]
        if part in TESTS:
            words = ["pytest", "-q", "--tb=short", "-m", "not exhaustive", *TESTS[part].split()]
            words += ["-k", "not vllm and not a_server_s"]  # these start servers on the CPU
        failed += [part] * bool(subprocess.run([sys.executable, "-m", *words]).returncode)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
