"""Tensors of [batch, row, head, dim] that the copy engine (TMA) moves, a tile at a time.

Rows past a sequence's end must arrive as zeros, since a weight of zero does not cancel a NaN, and must not
be written. So their maps are ragged (`runtime/ragged.py`).
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.device import compat, tiles
from estoc.fmha.problem import Array
from estoc.fmha.sequences import clamp
from estoc.runtime import ragged as ragged_maps
from estoc.runtime.launch import Int, TensorMap

_LONG = gl.constexpr(ragged_maps.LINES)


class Mapped(NamedTuple):
    tma: Any
    batch_rows: Any  # a ragged map has no axis left for the batch, and counts it in rows
    rows: Any
    width: Any
    size: Any  # of a tile, in bytes
    pieces: Any  # of float32, which count as batch entries; or 1
    ragged: Any


def can_be_ragged(array: Array) -> bool:
    by_row = array.strides[1] or array.vector
    batch_rows, rest = divmod(array.strides[0], by_row)
    return (
        not rest and array.shape[0] * batch_rows + array.shape[1] < _LONG.value and by_row < ragged_maps.WRAP
    )


def argument(array: Array, rows: int, width: int, ragged: bool, pieces: int = 1) -> Mapped:
    # An axis of size one has no stride of its own, and the encoder wants a multiple of 16 bytes.
    batch, length, heads = (
        size if stride else 1 for size, stride in zip(array.shape, array.strides[:3], strict=False)
    )
    by_batch, by_row, by_head = (stride or array.vector for stride in array.strides[:3])
    shape: tuple[int, ...] = (batch, heads, length, array.shape[3])
    strides: tuple[int, ...] = (by_batch, by_head, by_row, 1)
    if ragged:
        shape, strides = ragged_maps.axes(shape[1:], strides[1:])
    tma = TensorMap(array.slot, array.dtype, shape, strides, (*[1] * (len(shape) - 2), rows, width))
    batch_rows = Int(array.strides[0] // by_row if ragged else 0)
    return Mapped(tma, batch_rows, rows, width, rows * width * array.dtype.itemsize, pieces, ragged)


@gluon.jit
def allocate(tensor: Mapped, count: gl.constexpr) -> gl.shared_memory_descriptor:
    dtype: gl.constexpr = tensor.tma.descriptor.dtype
    layout: gl.constexpr = tiles.swizzled([tensor.rows, tensor.width], dtype)
    return gl.allocate_shared_memory(dtype, [count, tensor.rows, tensor.width], layout)


@gluon.jit
def _coordinates(
    tensor: Mapped, batch: gl.tensor, head: gl.tensor, row: gl.tensor, col: gl.tensor, rows_left: gl.tensor
) -> gl.tuple:
    # A broadcast axis has size one in the map.
    shape = tensor.tma.descriptor.shape
    if tensor.ragged:
        valid = clamp(rows_left, 0, tensor.rows)
        end = batch * tensor.batch_rows + row + valid
        return _LONG, end, gl.minimum(head, shape[2] - 1), _LONG - valid, col
    else:
        return gl.minimum(batch, shape[0] - 1), gl.minimum(head, shape[1] - 1), row, col


@gluon.jit
def load(
    tensor: Mapped,
    batch: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
    col: gl.tensor,
    rows_left: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    at = _coordinates(tensor, batch, head, row, col, rows_left)
    compat.tma_load(tensor.tma.descriptor, at, barrier, tiles.as_block(tensor.tma, buffer))


@gluon.jit
def store(
    tensor: Mapped,
    batch: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
    col: gl.tensor,
    rows_left: gl.tensor,
    buffer: gl.shared_memory_descriptor,
    values: gl.tensor,
) -> None:
    """Round `values` and send them off through `buffer`, once the last store has left it."""
    rounded = values.to(buffer.dtype)
    hopper.tma.store_wait(0)
    compat.barrier()  # only the thread that started a store can wait for it
    buffer.store(rounded)
    hopper.fence_async_shared()
    at = _coordinates(tensor, batch, head, row, col, rows_left)
    compat.tma_store(tensor.tma.descriptor, at, tiles.as_block(tensor.tma, buffer))
