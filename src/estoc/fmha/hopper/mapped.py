"""Tensors of [batch, row, head, dim] that the copy engine (TMA) moves, a tile at a time.

Rows past a sequence's end must arrive as zeros: a weight of zero does not cancel a NaN. TMA zero-fills only
past the end of a map, so a ragged map has two axes with the row's stride. One, a tile long, is entered so
that the sequence's last row is its last. The other moves it into place. As neither coordinate may be
negative, the map starts one tile before the tensor; nothing there is ever touched.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.device import compat, tiles
from estoc.fmha.problem import Array
from estoc.fmha.sequences import clamp
from estoc.runtime.launch import TensorMap


class Mapped(NamedTuple):
    tma: Any
    rows: Any
    width: Any
    size: Any  # of a tile, in bytes
    ragged: Any


@dataclass(slots=True)
class Shifted:
    """Stands in a launch for a tensor whose map starts `elements` early."""

    tensor: Tensor
    elements: int

    def data_ptr(self) -> int:
        return self.tensor.data_ptr() - self.elements * self.tensor.element_size()

    # The rest is for the simulator, which wants the extent.

    @property
    def shape(self) -> tuple[int, ...]:
        return (2, *self.tensor.shape)

    def stride(self) -> tuple[int, ...]:
        return (self.elements, *self.tensor.stride())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor, name)


def argument(array: Array, rows: int, width: int, ragged: bool) -> Mapped:
    # An axis of size one has no stride of its own, and the encoder wants a multiple of 16 bytes.
    batch, length, heads = (
        size if stride else 1 for size, stride in zip(array.shape, array.strides[:3], strict=False)
    )
    by_batch, by_row, by_head = (stride or array.vector for stride in array.strides[:3])
    lengths = (length + 1, rows) if ragged else (length,)
    shape = (batch, heads, *lengths, array.shape[3])
    strides = (by_batch, by_head, *[by_row] * len(lengths), 1)
    block = (*[1] * (len(shape) - 2), rows, width)
    size = rows * width * array.dtype.itemsize
    return Mapped(TensorMap(array.slot, array.dtype, shape, strides, block), rows, width, size, ragged)


def shifts(*maps: Mapped) -> dict[int, int]:
    """For each slot that must hold a `Shifted`, by how many elements."""
    return {each.tma.slot: each.rows * each.tma.strides[2] for each in maps if each.ragged}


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
    batch, head = gl.minimum(batch, shape[0] - 1), gl.minimum(head, shape[1] - 1)
    if tensor.ragged:
        valid = clamp(rows_left, 0, tensor.rows)
        return batch, head, row + valid, tensor.rows - valid, col
    else:
        return batch, head, row, col


@gluon.jit
def _as_block(tensor: Mapped, buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    descriptor = tensor.tma.descriptor
    return compat.reinterpret(buffer, descriptor.dtype, descriptor.block_type.shape, descriptor.layout)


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
    compat.tma_load(tensor.tma.descriptor, at, barrier, _as_block(tensor, buffer))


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
    compat.tma_store(tensor.tma.descriptor, at, _as_block(tensor, buffer))
