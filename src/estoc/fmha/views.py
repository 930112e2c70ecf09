"""Tensors of [batch, row, head, dim] as threads reach them. Offsets are 64 bits wide."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.fmha.problem import Array
from estoc.runtime.launch import Int, Pointer


class View(NamedTuple):
    base: Any
    batch_stride: Any
    row_stride: Any
    head_stride: Any
    dim_stride: Any
    size: Any  # of the last axis
    by_row: Any  # false if all rows are one, which then need not be read for each


class Lines(NamedTuple):
    """Some rows of a view."""

    starts: Any
    valid: Any


def argument(array: Array, scores: bool = False, narrow: bool = False) -> View:
    """Head sizes are compile-time constants. With `scores`, the last axis is the keys, and is not.

    `narrow` suits a loop that works out each row's address anew, which takes less from strides of 32 bits.
    """
    multiple = array.vector if array.vectorised else 1
    *outer, last = array.strides
    bits = 32 if narrow and max(outer) < 1 << 31 else 64
    batch, row, head = (Int(stride, multiple, bits) for stride in outer)
    size: Any = array.shape[3]
    if scores:
        size = Int(size, multiple if size % multiple == 0 else 1)
    step = 1 if last == 1 else Int(last, bits=64)
    return View(
        Pointer(array.slot, array.dtype, array.vectorised),
        batch,
        row,
        head,
        step,
        size,
        not scores or row.value > 0,
    )


def pointer(array: Array | None) -> Pointer | bool:
    """To a small tensor, wherever it starts. False if absent, as Triton 3.6 takes no None inside a tuple."""
    return Pointer(array.slot, array.dtype, aligned=False) if array else False


@triton.jit
def _offset(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    if stride.dtype == tl.int64:
        return index * stride
    else:  # one instruction, if both are unsigned
        return index.to(tl.uint32).to(tl.int64) * stride.to(tl.uint32).to(tl.int64)


@triton.jit
def lines(view: View, batch: tl.tensor, rows: tl.tensor, heads: tl.tensor, valid: tl.tensor) -> Lines:
    start = _offset(heads, view.head_stride) + _offset(batch, view.batch_stride)
    if view.by_row:
        return Lines(view.base + (start + _offset(rows, view.row_stride)), valid)
    else:
        return Lines(view.base + start, True)


@triton.jit
def load(view: View, at: Lines, dims: tl.tensor) -> tl.tensor:
    return tl.load(at.starts + dims * view.dim_stride, at.valid & (dims < view.size), 0)


@triton.jit
def store(view: View, at: Lines, dims: tl.tensor, values: tl.tensor, add: tl.constexpr = False) -> None:
    where, inside = at.starts + dims * view.dim_stride, at.valid & (dims < view.size)
    if add:
        tl.atomic_add(where, values, inside, sem="relaxed")
    else:
        tl.store(where, values.to(view.base.dtype.element_ty), inside)
