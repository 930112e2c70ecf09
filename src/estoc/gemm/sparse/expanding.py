"""A mainloop for the portable kernel that puts a 2:4 operand's zeros back in registers.

It serves what the sparse tensor cores of every chip cannot: FP8, and float32 that must not be rounded.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.formats import codes
from estoc.formats.sparse_kernels import expand
from estoc.gemm import scheduler, strided
from estoc.gemm.portable.kernel import Mainloop


class Format(NamedTuple):
    """A K step is what one word of metadata describes."""

    metadata: strided.Strided
    codings: Any  # of the two operands, if they are FP8 bytes


@triton.jit
def multiply(mainloop: Mainloop, work: scheduler.Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    exact: tl.constexpr = mainloop.a.base.dtype.element_ty == tl.int8
    sums = tl.zeros((rows.shape[0], cols.shape[1]), tl.int32 if exact else tl.float32)
    depth, half = tl.arange(0, mainloop.tile_k)[:, None], tl.arange(0, mainloop.tile_k // 2)[None, :]
    for k in range(work.k_begin, work.k_end):
        kept = strided.load(mainloop.a, strided.Block(work.batch, work.row, k * half.shape[1], rows, half))
        words = strided.load(mainloop.format.metadata, strided.Block(work.batch, work.row, k, rows, k * 0))
        dense = strided.load(
            mainloop.b, strided.Block(work.batch, k * mainloop.tile_k, work.col, depth, cols)
        )
        if len(mainloop.format.codings) > 0:
            kept = codes.decode(kept, mainloop.format.codings[0]).to(tl.float16)
            dense = codes.decode(dense, mainloop.format.codings[1]).to(tl.float16)
        sums = tl.dot(expand(kept, words), dense, sums, input_precision="ieee", out_dtype=sums.dtype)
    return sums
