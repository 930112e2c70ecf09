"""`estoc build`: fill the cache ahead of time, in parallel and without a GPU."""

import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import TYPE_CHECKING, Annotated

import typer

from estoc import arch as archs
from estoc.errors import ArgumentError

if TYPE_CHECKING:
    from estoc.ops.ahead import Job

_MOST_WORKERS = 16  # each imports PyTorch


def build(
    arch: Annotated[
        str,
        typer.Option(
            envvar=["TORCH_CUDA_ARCH_LIST", "CUTLASS_NVCC_ARCHS"],
            help='Targets, as in "8.6;9.0a;12.0+PTX", "90a;100f" or "Hopper".',
        ),
    ],
    dtype: Annotated[str, typer.Option(help="Types, out of f16, bf16 and f32.")] = "bf16,f16",
    layout: Annotated[str, typer.Option(help="Layouts of A and B. TN is that of linear.")] = "TN,TT",
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="By default one for each core.")
    ] = None,
) -> None:
    """Compile the matrix products' kernels for a list of GPUs into the cache. Needs no GPU."""
    served = archs.serving(arch)

    from estoc.ops import ahead, samples
    from estoc.runtime import cache

    dtypes = [samples.read_dtype("--dtype", name) for name in _items(dtype)]
    layouts = _items(layout)
    if wrong := [letters for letters in layouts if not re.fullmatch("[TN]{2}", letters.upper())]:
        raise ArgumentError(f"--layout: {wrong[0]!r} is not one of TN, TT, NN and NT")
    for name, targets in served.items():
        print(
            f"{name}: {', '.join(map(str, targets)) or 'nothing to build, as PyTorch computes before sm_80'}"
        )
    # A cubin and its PTX are one entry in the cache.
    distinct = {target.sm: target for targets in served.values() for target in targets}
    work = [job for target in distinct.values() for job in ahead.jobs(target, dtypes, layouts)]

    # The cache itself falls back to memory in silence, which here would waste the whole build.
    cache.folder().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=cache.folder()).close()
    before = set(cache.folder().glob("*.zip"))
    _compile_all(work, jobs or min(len(os.sched_getaffinity(0)), _MOST_WORKERS))
    new = set(cache.folder().glob("*.zip")) - before
    print(f"{len(new)} kernels added to {cache.folder()}")


def _items(text: str) -> list[str]:
    return list(dict.fromkeys(re.split(r"[;,\s]+", text.strip())))


def _compile_all(work: list["Job"], workers: int) -> None:
    from rich.progress import track

    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        futures = [pool.submit(_compile, job) for job in work]
        for future in track(as_completed(futures), f"Compiling {len(work)} kernels", len(work)):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(job: "Job") -> None:
    job.compile()
