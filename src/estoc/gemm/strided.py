"""Matrices that threads address directly."""

from dataclasses import replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.device import ptx
from estoc.gemm.problem import Matrix
from estoc.runtime.launch import Int, Pointer

_MOST_PREFETCHED = tl.constexpr(4096)  # bytes


class Strided(NamedTuple):
    base: Any
    rows: Any
    cols: Any
    row_stride: Any
    col_stride: Any
    outer_stride: Any
    inner_stride: Any
    same_rows: Any  # a row vector, broadcast
    same_cols: Any
    ragged: Any  # the axis that is seen through a group's window, or -1


def argument(matrix: Matrix, *, vectors: bool = True, broadcasts: bool = False, ragged: int = -1) -> Strided:
    """`matrix` for a kernel, which may count on whole runs of `matrix.run` elements unless told not to."""
    fast, slow = matrix.fast_axis, 1 - matrix.fast_axis
    same = [broadcasts and axis == slow and matrix.strides[slow] == 0 for axis in (0, 1)]
    matrix = replace(matrix, shape=(1 if same[0] else matrix.shape[0], 1 if same[1] else matrix.shape[1]))
    run = matrix.run if vectors else 1
    extents = [Int(extent, run if axis == fast else 1) for axis, extent in enumerate(matrix.shape)]
    strides: list[Int | int] = [
        Int(step, run if axis == slow else 1, 64) for axis, step in enumerate(matrix.strides)
    ]
    if matrix.strides[fast] == 1:
        strides[fast] = 1
    outer, inner = (Int(stride, run, 64) for stride in matrix.batch_strides)
    return Strided._make(
        [Pointer(matrix.slot, matrix.dtype, run > 1), *extents, *strides, outer, inner, *same, ragged]
    )


class Block(NamedTuple):
    """Where a block of elements lies. With the corner kept apart, most of each address is a constant."""

    batch: Any
    top: Any
    left: Any
    rows: Any  # a column of indices from the corner
    cols: Any  # a row of them


@triton.jit
def extents(matrix: Strided, batch: tl.tuple) -> tl.tuple:
    """The rows and columns that this member of the batch may touch."""
    rows = batch[3] - batch[2] if matrix.ragged == 0 else matrix.rows
    return rows, batch[3] - batch[2] if matrix.ragged == 1 else matrix.cols


@triton.jit
def locate(matrix: Strided, block: Block) -> tl.tuple:
    """Pointers to a block, and which of them lie inside the matrix."""
    start = matrix.base + (block.batch[0] * matrix.outer_stride + block.batch[1] * matrix.inner_stride)
    if matrix.ragged >= 0:
        start += block.batch[2].to(tl.int64) * (matrix.col_stride if matrix.ragged else matrix.row_stride)
    height, width = extents(matrix, block.batch)
    # Adding the corner first keeps these products inside the loop over tiles. Hoisted, they would spill.
    down = (block.top.to(tl.int64) + block.rows.to(tl.int64)) * matrix.row_stride
    across = (block.left.to(tl.int64) + block.cols.to(tl.int64)) * matrix.col_stride
    rows, cols = block.rows < height - block.top, block.cols < width - block.left
    if matrix.same_rows:
        return start + across, cols
    elif matrix.same_cols:
        return start + down, rows
    else:
        return start + down + across, rows & cols


@triton.jit
def prefetch(
    matrix: Strided, batch: tl.tuple, top: tl.tensor, left: tl.tensor, rows: tl.constexpr, cols: tl.constexpr
) -> None:
    """For the leader: pull part of a vector into the L2, unless it is spread too thinly."""
    zero = top * 0
    down, across = tl.minimum(rows, matrix.rows - top) - 1, tl.minimum(cols, matrix.cols - left) - 1
    first, inside = locate(matrix, Block(batch, top, left, zero, zero))
    last, _ = locate(matrix, Block(batch, top, left, down, across))
    if inside & (last.to(tl.int64) - first.to(tl.int64) < _MOST_PREFETCHED):
        ptx.prefetch_span(first, last)


@triton.jit
def load(matrix: Strided, block: Block) -> tl.tensor:
    pointers, inside = locate(matrix, block)
    return tl.load(pointers, inside, 0)


@triton.jit
def store(matrix: Strided, block: Block, values: tl.tensor) -> None:
    pointers, inside = locate(matrix, block)
    tl.store(pointers, values, inside)
