"""`estoc build`: fill the cache ahead of time, in parallel and without a GPU."""

import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product
from typing import TYPE_CHECKING, Annotated

import typer

from estoc import arch as archs
from estoc.cli import flags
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
    dtype: Annotated[
        str,
        typer.Option(
            help="Types and formats, as in f16, f32, int8, nvfp4 or sparse_bf16. "
            "bf16/nvfp4 is a bf16 input with an nvfp4 weight."
        ),
    ] = "bf16,f16",
    precision: flags.Precision = None,
    layout: Annotated[str, typer.Option(help="Layouts of A and B. TN is that of linear.")] = "TN,TT",
    head_size: Annotated[
        str, typer.Option(help="Of attention, in each 16-bit or 32-bit float type. `none` leaves it out.")
    ] = "64,128",
    group: Annotated[str, typer.Option(help="Query heads for each key head.")] = "1,4",
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="By default one for each core.")
    ] = None,
) -> None:
    """Compile products and attention for a list of GPUs into the cache. Needs no GPU."""
    served = archs.serving(arch)

    import torch

    from estoc.ops import ahead, dtypes, samples
    from estoc.runtime import cache

    pairs = [
        samples.read_types(("--dtype",) * 2, a, b) if slash else samples.read_types(("--dtype",) * 2, None, a)
        for a, slash, b in (name.partition("/") for name in _items(dtype))
    ]
    floats = [a for a, b in pairs if a == b and a in dtypes.FLOATS]
    if precision and torch.float32 not in floats:
        raise ArgumentError("--precision is for float32 products, so add f32 to --dtype")
    sizes = [] if head_size.strip().lower() == "none" else _numbers("--head-size", head_size)
    groups = _numbers("--group", group)
    layouts = _items(layout)
    if wrong := [letters for letters in layouts if not re.fullmatch("[TN]{2}", letters.upper())]:
        raise ArgumentError(f"--layout: {wrong[0]!r} is not one of TN, TT, NN and NT")
    for name, targets in served.items():
        print(
            f"{name}: {', '.join(map(str, targets)) or 'nothing to build, as PyTorch computes before sm_80'}"
        )
    # A cubin and its PTX are one entry in the cache.
    distinct = {target.sm: target for targets in served.values() for target in targets}
    wanted: list[Job] = []
    for target in distinct.values():
        for pair in pairs:
            wanted += ahead.product_jobs(
                target, pair, layouts, precision if pair[0] == torch.float32 else None
            )
        for each, size in product(floats, sizes):
            wanted += ahead.attention_jobs(target, each, size, groups)
    work = ahead.distinct(wanted)

    # The cache itself falls back to memory in silence, which here would waste the whole build.
    cache.folder().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=cache.folder()).close()
    before = set(cache.folder().glob("*.zip"))
    _compile_all(work, jobs or min(len(os.sched_getaffinity(0)), _MOST_WORKERS))
    new = set(cache.folder().glob("*.zip")) - before
    print(f"{len(new)} kernels added to {cache.folder()}")


def _items(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^;,\s]+", text) or [text]))


def _numbers(flag: str, text: str) -> list[int]:
    if not all(item.isdecimal() and int(item) for item in _items(text)):
        raise ArgumentError(f"{flag}: {text!r} is not a list of positive integers")
    return list(map(int, _items(text)))


def _compile_all(work: list["Job"], workers: int) -> None:
    from rich.progress import track

    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        futures = [pool.submit(_compile, job) for job in work]
        for future in track(as_completed(futures), "Compiling", len(work)):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(job: "Job") -> None:
    job.compile()
