"""Finish the sums of split operands: undo their scale, and compute by FMA each one that is not finite.

A sum's fate depends only on its own row and column, so this keeps results invariant to the batch. It runs
before the fix-up and the epilogue, in Triton or in Gluon.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.gemm import scheduler, strided
from estoc.gemm.problem import Problem
from estoc.gemm.split import pieces
from estoc.runtime.launch import Int

_RUN = tl.constexpr(64)  # terms that are summed before they join the total
_IN_FLIGHT = tl.constexpr(4)
_LARGEST = tl.constexpr(3.4028234663852886e38)


class Repair(NamedTuple):
    a: strided.Strided
    b: strided.Strided  # K x N
    k: Any
    tile_k: Any


def argument(problem: Problem, tile_k: int) -> Repair:
    a, b = (strided.argument(side, vectors=False) for side in (problem.a, problem.b.transposed()))
    return Repair(a, b, Int(problem.k), tile_k)


@triton.jit
def finish(
    repair: Repair, work: scheduler.Work, chunks: tl.tuple, rows: tl.tensor, cols: tl.tensor
) -> tl.tuple:
    """`chunks` are equal column chunks from the corner of `work`; `rows` and `cols` index the first."""
    chunks = [chunk * pieces.UNSCALE for chunk in chunks]
    probe = chunks[0]
    for index in tl.static_range(1, len(chunks)):
        probe += chunks[index]
    if _any_lost(probe):
        repaired: tl.tuple = ()
        for index in tl.static_range(len(chunks)):
            chunk = chunks[index]
            if len(chunks) == 1 or _any_lost(chunk):
                exact = _by_fma(repair, work, work.col + index * cols.shape[1], rows, cols)
                chunk = tl.where(tl.abs(chunk) <= _LARGEST, chunk, exact)
            repaired += (chunk,)
        chunks = repaired
    return chunks


@triton.jit
def _any_lost(sums: tl.tensor) -> tl.tensor:
    """Finite sums are under 2^82 here, so their total cannot overflow."""
    return ~(tl.abs(tl.sum(tl.sum(sums, 1), 0)) <= _LARGEST)


@triton.jit
def _by_fma(
    repair: Repair, work: scheduler.Work, left: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    zeros = (rows * cols * 0).to(tl.float32)
    begin, end = work.k_begin * repair.tile_k, tl.minimum(work.k_end * repair.tile_k, repair.k)
    a, in_a = strided.locate(repair.a, strided.Block(work.batch, work.row, begin, rows, begin * 0))
    b, in_b = strided.locate(repair.b, strided.Block(work.batch, begin, left, begin * 0, cols))
    total = zeros
    for start in range(begin, end, _RUN):
        part = zeros
        for k in range(start, tl.minimum(start + _RUN, end), _IN_FLIGHT):
            for ahead in tl.static_range(_IN_FLIGHT):
                done, present = k + ahead - begin, k + ahead < end
                column = tl.load(a + done * repair.a.col_stride, in_a & present, 0)
                row = tl.load(b + done * repair.b.row_stride, in_b & present, 0)
                column, row = tl.broadcast(column, row)
                part = tl.fma(column, row, part)
        total += part
    return total
