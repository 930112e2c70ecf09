"""Flags that several commands share, and the spellings that CUTLASS's example 74 accepts for them."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from estoc.errors import ArgumentError, UnsupportedError


def _lower(text: str | None) -> str | None:
    return text and text.lower()


def output_file(help: str) -> Any:
    """A shell leaves the ~ of --flag=~/name as it is."""
    return typer.Option(callback=lambda path: path and Path(path).expanduser(), help=help)


M = Annotated[int, typer.Option("--m", "-m", min=0, help="Rows of A and of the output.")]
N = Annotated[int, typer.Option("--n", "-n", min=0, help="Columns of B and of the output.")]
K = Annotated[int, typer.Option("--k", "-k", min=0, help="Columns of A, rows of B.")]
Dtype = Annotated[
    str,
    typer.Option(
        help="Type of A and B: f16, bf16, f32, e4m3, e5m2, int8, uint8, a quantised format such as nvfp4 or "
        "mxfp8:e5m2, or one of these after sparse_ for a 2:4 sparse B."
    ),
]
DtypeB = Annotated[str | None, typer.Option(help="Type of B, if it is not A's.")]
OutDtype = Annotated[str | None, typer.Option(help="Type of C and D: f32, or int32 for integers.")]
Precision = Annotated[
    str | None, typer.Option(callback=_lower, help="For f32: bf16x9, bf16x6, bf16x3 or tf32.")
]
FastAccum = Annotated[bool, typer.Option("--fast-accum", help="Leave FP8 sums in the tensor cores.")]
Layout = Annotated[str, typer.Option(help="A, B and optionally D: T is row-major, N column-major.")]
Arch = Annotated[
    str | None, typer.Option(help="Target, such as sm_90a. By default this GPU's, or else sm_90a.")
]
Decomposition = Annotated[str, typer.Option(help="Heuristic, SplitK, StreamK or DataParallel.")]
Splits = Annotated[int, typer.Option(min=1, help="Parts of K under SplitK. With 1, the cost model chooses.")]
Backend = Annotated[
    str | None,
    typer.Option(
        callback=_lower, help="hopper, blackwell or portable. By default the fastest that the target has."
    ),
]
Tile = Annotated[str | None, typer.Option(help="Fix the tile, as in 128x256x64.")]

_DECOMPOSITIONS = {
    "heuristic": ("Heuristic", "h", ""),
    "split_k": ("SplitK", "spk"),
    "stream_k": ("StreamK", "stk"),
    "data_parallel": ("DataParallel", "dp"),
}
_REDUCTIONS = {True: ("Deterministic", "d", ""), False: ("Nondeterministic", "n")}


def _pick(flag: str, text: str, spellings: dict[Any, tuple[str, ...]]) -> Any:
    for meaning, names in spellings.items():
        if re.sub(r"[-_\s]", "", text).lower() in map(str.lower, names):
            return meaning
    raise ArgumentError(
        f"--{flag}: {text!r} is not one of {', '.join(names[0] for names in spellings.values())}"
    )


def mode_name(decomposition: str) -> str:
    return _DECOMPOSITIONS[decomposition][0]


def options(
    decomposition: str, splits: int, reduction: str, backend: str | None, tile: str | None
) -> dict[str, Any]:
    """The keyword arguments that the flags stand for."""
    sides = re.fullmatch(r"\W*(\d+)[x*,\s]+(\d+)[x*,\s]+(\d+)\W*", tile.lower()) if tile else None
    if tile and not sides:
        raise ArgumentError(f"--tile: write {tile!r} like 128x256x64")
    return {
        "decomposition": _pick("decomposition", decomposition, _DECOMPOSITIONS),
        "splits": splits if splits > 1 else None,
        "deterministic": _pick("reduction", reduction, _REDUCTIONS),
        "backend": backend,
        "tile": tuple(map(int, sides.groups())) if sides else None,
    }


def types(dtype: str, dtype_b: str | None, out_dtype: str | None) -> tuple[Any, ...]:
    """Of A, B and the output."""
    import torch

    from estoc.ops import samples

    a, b = samples.read_types(("--dtype", "--dtype-b"), dtype, dtype_b)
    usual = torch.int32 if samples.default_result(a, b) == torch.int32 else torch.float32
    return a, b, samples.read_dtype("--out-dtype", out_dtype or usual)


@contextlib.contextmanager
def running_on(arch: str | None) -> Iterator[str]:
    """Use the GPU if it can run `arch`'s code, and the simulator if not. Gives the device for tensors."""
    import torch

    import estoc
    from estoc import arch as archs
    from estoc.runtime import executor

    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    target = archs.resolve(arch) if arch else archs.for_device(10 * major + minor) or archs.resolve("sm_90a")
    if target.runs_on(10 * major + minor):
        with executor.using("cuda", executor.gpu(torch.cuda.current_device(), target)):
            try:
                yield "cuda"
            except torch.OutOfMemoryError as error:
                raise UnsupportedError(
                    str(error).partition(" GPU ")[0].rstrip("."), "smaller sizes"
                ) from None
    else:
        with estoc.simulate(target):
            yield "cpu"


def check_room(elements: int, device: str) -> None:
    """Refuse a problem whose float64 reference cannot fit, before any of it is allocated."""
    import torch

    if device == "cuda":
        room, place = torch.cuda.mem_get_info()[1], "the GPU"
    else:
        room, place = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "this machine"
    if 8 * elements > room:
        rule = (
            f"checking these sizes takes over {elements / 2**27:.3g} GiB, and {place} has {room / 2**30:.3g}"
        )
        raise UnsupportedError(rule, "smaller sizes")


def check_output(flag: str, path: Path | None, chart: bool = False) -> None:
    """Fail before the work is done, not after."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentError(f"--{flag}: {path} is not a file in an existing folder")
    if chart and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ArgumentError(f"--{flag}: {path} must end in .png, .svg or .pdf")
    if chart and not importlib.util.find_spec("matplotlib"):
        raise UnsupportedError(f"--{flag} needs matplotlib", "installing it, or estoc's `plot` extra")
