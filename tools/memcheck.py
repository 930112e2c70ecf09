"""Run every family of kernels under compute-sanitizer's memcheck, on an H100.

    python tools/memcheck.py [the path of compute-sanitizer]

The calls are those of tests/stress/examples.py, and the portable ones run again as they are built for sm_80.
Their kernels are first compiled in parallel, outside the sanitizer. Inside, every tensor has an allocation of
exactly its own size.
"""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

from estoc import arch
from estoc.ops import rehearsal
from estoc.runtime import executor

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from stress.examples import EXAMPLES, FOR_SM_80, Maker

INSIDE = "--inside"
BUILDS = {arch.resolve("sm_90a"): list(EXAMPLES), arch.resolve("sm_80+PTX"): FOR_SM_80}


class Apart(executor.Executor):
    """The GPU, but with each temporary in an allocation of its own. It would otherwise join a call's."""

    def __init__(self, target: arch.Target) -> None:
        gpu = executor.gpu(0, target)
        self.machine, self.prepare, self.counters = gpu.machine, gpu.prepare, gpu.counters


def launch_all() -> None:
    for target, names in BUILDS.items():
        with executor.using("cuda", Apart(target)):
            for name in names:
                print(f"{target}: {name}", flush=True)
                EXAMPLES[name](Maker("cuda"))()
                torch.cuda.synchronize()


def sanitize(program: str = "compute-sanitizer") -> int:
    for target, names in BUILDS.items():
        calls = [EXAMPLES[name](Maker("meta")) for name in names]
        rehearsal.compile_all(rehearsal.launches_of(calls, executor.gpu(0, target).machine))
    # API errors are left out because cuda-bindings probes the driver for entry points that it may lack.
    flags = ["--report-api-errors", "no", "--error-exitcode", "1", "--padding", "256", "--print-limit", "10"]
    uncached = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run([program, *flags, sys.executable, __file__, INSIDE], env=uncached).returncode


if __name__ == "__main__":
    with mock.patch("estoc.fmha.plan._build_for_other_lengths"):
        sys.exit(launch_all() if INSIDE in sys.argv else sanitize(*sys.argv[1:]))
