"""`estoc tune`: measure the kernels for some products, and keep the winners."""

import itertools
import re
from typing import Annotated, Any

import typer

from estoc.cli import flags
from estoc.errors import ArgumentError, UnsupportedError


def tune(
    shapes: Annotated[
        list[str], typer.Argument(help="MxNxK. Each size may be a list, as in 1,8,16x4096x4096.")
    ],
    dtype: flags.Dtype = "bf16",
    dtype_b: flags.DtypeB = None,
    out_dtype: Annotated[str | None, typer.Option(help="By default linear's.")] = None,
    layout: Annotated[str, typer.Option(help="Of A and B. TN is that of linear.")] = "TN",
    bias: Annotated[bool, typer.Option("--bias", help="Tune the product with a bias.")] = False,
    precision: flags.Precision = None,
    fast_accum: flags.FastAccum = False,
    candidates: Annotated[int, typer.Option(min=1, help="Kernels to time for each shape.")] = 16,
) -> None:
    """Time candidate kernels for each shape, and keep the fastest in the cache for this GPU model."""
    sizes = [size for text in shapes for size in _read(text)]

    import torch

    import estoc
    from estoc.ops import samples
    from estoc.runtime import cache, executor

    types = samples.read_types(("--dtype", "--dtype-b"), dtype, dtype_b)
    result = samples.read_dtype("--out-dtype", out_dtype or samples.default_result(*types))
    if (letters := samples.read_layout(layout))[2] != "T":
        raise ArgumentError("--layout: for a column-major output, call estoc.tune with out=")
    if not (torch.cuda.is_available() and executor.for_device(torch.device("cuda"))):
        raise UnsupportedError(
            "tuning needs a GPU of sm_80 or later", "`estoc explain`, which predicts times"
        )

    torch.manual_seed(0)
    for shape in dict.fromkeys(sizes):
        inputs = samples.layer(shape, letters, types, "cuda", samples.random)
        inputs += [torch.ones(shape[1], dtype=result, device="cuda")] * bias
        options: dict[str, Any] = {"out_dtype": result, "precision": precision, "fast_accum": fast_accum}
        print(estoc.tune(estoc.linear, *inputs, candidates=candidates, **options))
    print(f"The winners are kept in {cache.folder() / 'tuned'}")


def _read(text: str) -> list[tuple[int, int, int]]:
    sides = re.split(r"[x*]", text.lower().replace(" ", ""))
    if len(sides) != 3 or not all(re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", side) for side in sides):
        raise ArgumentError(f"write the shape {text!r} like 16x4096x4096, or 1,8,16x4096x4096")
    return [(int(m), int(n), int(k)) for m, n, k in itertools.product(*(side.split(",") for side in sides))]
