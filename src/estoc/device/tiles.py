"""Tiles in registers and shared memory, for Gluon kernels. A layout's `shape` is one block's."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import compat
from estoc.runtime.launch import Tma


@gluon.constexpr_function
def stacked(blocks: int) -> list[list[int]]:
    """The spread (Gluon's cga_layout) in which a cluster's blocks hold a tile's rows in order of rank."""
    return [[1 << bit, 0] for bit in range(blocks.bit_length() - 1)]


@gluon.constexpr_function
def swizzled(shape: list[int], dtype: gl.dtype, spread: Any = ()) -> gl.NVMMASharedLayout:
    """The layout in which TMA and the tensor cores expect a tile. It matches `TensorMap.swizzle_bytes`."""
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(128, shape[-1] * bits // 8), bits, len(shape), cga_layout=list(spread))


@gluon.constexpr_function
def coalesced(shape: list[int], fast_axis: int, vector: int, warps: int, blocks: int = 1) -> gl.BlockedLayout:
    """A layout in which a warp's threads hold neighbouring vectors along `fast_axis`."""
    lanes = min(32, shape[fast_axis] // vector)
    order = 1 if fast_axis else -1
    sizes = [1, vector][::order], [32 // lanes, lanes][::order], [warps, 1][::order]
    return gl.BlockedLayout(*sizes, [fast_axis, 1 - fast_axis], stacked(blocks))


@gluon.constexpr_function
def wgmma_sums(cols: int, depth: int = 16) -> gl.NVMMADistributedLayout:
    """The layout of one Hopper warpgroup's accumulator, for instructions that take `depth` of K."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cols, depth])


@gluon.constexpr_function
def wgmma_operand(cols: int) -> gl.DotOperandLayout:
    """Of a 16-bit operand in registers, for sums this wide."""
    return gl.DotOperandLayout(0, wgmma_sums(cols), 2)


@gluon.jit
def like(values: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """A row, a column or a number that each thread holds already, in the layout of `tile`."""
    if len(values.shape) == 0:
        return values
    else:
        return gl.convert_layout(values, tile.type.layout, assert_trivial=True)


@gluon.jit
def as_block(tma: Tma, buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """A tile's buffer in the shape of a tensor map's block, as TMA wants it."""
    descriptor = tma.descriptor
    return compat.reinterpret(buffer, descriptor.dtype, descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def indices(rows: gl.constexpr, cols: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    """A column of row numbers and a row of column numbers."""
    down = gl.arange(0, rows, gl.SliceLayout(1, layout))[:, None]
    return down, gl.arange(0, cols, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def column_chunks(tile: gl.tensor, width: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    """Cut an accumulator into chunks of `width` columns. This only renames registers."""
    if tile.shape[1] == width:
        return (gl.convert_layout(tile, layout, assert_trivial=True),)
    else:
        left, right = gl.split(
            gl.permute(gl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), [0, 2, 1])
        )
        return column_chunks(left, width, layout) + column_chunks(right, width, layout)


@gluon.jit
def side_by_side(chunks: gl.tuple, layout: gl.constexpr) -> gl.tensor:
    """The reverse of `column_chunks`."""
    if len(chunks) == 1:
        return chunks[0]
    else:
        half: gl.constexpr = len(chunks) // 2
        left, right = side_by_side(chunks[:half], layout), side_by_side(chunks[half:], layout)
        both = gl.reshape(gl.permute(gl.join(left, right), [0, 2, 1]), [left.shape[0], 2 * left.shape[1]])
        return gl.convert_layout(both, layout, assert_trivial=True)
