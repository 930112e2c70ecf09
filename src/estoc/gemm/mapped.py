"""Matrices that the copy engine (TMA) moves, a tile at a time.

A group's rows end anywhere, so its map is ragged (`runtime/ragged.py`), in place of the two batch axes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import compat, ptx, tiles
from estoc.device.team import Turn
from estoc.gemm.problem import ALIGNMENT, Matrix, Problem
from estoc.runtime import ragged as ragged_maps
from estoc.runtime.launch import TensorMap


class Mapped(NamedTuple):
    tma: Any  # over [outer batch, inner batch, slow axis, fast axis]
    transposed: Any  # whether the matrix's rows are the fast axis
    ragged: Any = False  # whether the slow axis is seen through a group's window


def refusal(problem: Problem, kernels: str) -> str | None:
    """Why `kernels`, which multiply 16-bit floats that TMA fetches, cannot take this product."""
    if problem.a.dtype not in (torch.float16, torch.bfloat16):
        return f"{kernels} multiply float16 and bfloat16, not {problem.a.dtype}"
    if problem.out.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"{kernels} do not write {problem.out.dtype}"
    return "TMA cannot describe an empty K" if problem.k == 0 else None


def argument(
    problem: Problem,
    matrix: Matrix,
    tile: tuple[int, int],
    spread: Sequence[Sequence[int]] = (),
    parts: int = 1,
) -> Mapped:
    """`tile` is what one block holds, and `spread` says how the blocks of a cluster lie beside each other."""
    transposed = matrix.fast_axis == 0
    order = -1 if transposed else 1
    shape = (*problem.copies(matrix), *matrix.shape[::order])
    # An axis of size one has no stride of its own, and the encoder wants a multiple of 16 bytes.
    strides = (*(step or matrix.vector for step in (*matrix.batch_strides, matrix.strides[transposed])), 1)
    if ragged := problem.ragged_axis(matrix) >= 0:
        shape, strides = ragged_maps.axes(shape[2:], strides[2:])
    block, bits = (1, 1, *tile[::order]), tuple((0, 0, *bit[::order]) for bit in spread)
    rounds = (
        problem.precision == "tf32" and matrix in (problem.a, problem.b) and matrix.dtype == torch.float32
    )
    tensor = TensorMap(matrix.slot, matrix.dtype, shape, strides, block, bits, parts, tf32=rounds)
    if block[-1] * matrix.dtype.itemsize == ALIGNMENT:  # too narrow to swizzle, or to be worth sharing
        tensor = replace(tensor, form="plain", parts=1)
    return Mapped(tensor, transposed, ragged)


@gluon.constexpr_function
def _without_batch(layout: gl.NVMMASharedLayout) -> gl.NVMMASharedLayout:
    spread = [list(bit[2:]) for bit in layout.cga_layout]
    swizzle, bits = layout.swizzle_byte_width, layout.element_bitwidth
    return gl.NVMMASharedLayout(swizzle, bits, 2, fp4_padded=layout.fp4_padded, cga_layout=spread)


@gluon.jit
def allocate(matrix: Mapped, count: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for `count` tiles, in the matrix's own order."""
    block: gl.constexpr = matrix.tma.descriptor.block_type
    layout: gl.constexpr = _without_batch(matrix.tma.descriptor.layout)
    return gl.allocate_shared_memory(block.element_ty, [count, block.shape[2], block.shape[3]], layout)


@gluon.jit
def view(buffer: gl.shared_memory_descriptor, transposed: gl.constexpr) -> gl.shared_memory_descriptor:
    if transposed:
        return buffer.permute((1, 0))
    else:
        return buffer


@gluon.jit
def _coordinates(matrix: Mapped, batch: gl.tuple, row: gl.tensor, col: gl.tensor) -> gl.tuple:
    # A broadcast axis has size one in the map.
    shape = matrix.tma.descriptor.shape
    outer, inner = gl.minimum(batch[0], shape[0] - 1), gl.minimum(batch[1], shape[1] - 1)
    line, place = (col, row) if matrix.transposed else (row, col)
    if matrix.ragged:
        return shape[2], batch[3], shape[2] - (batch[3] - batch[2]) + line, place
    else:
        return outer, inner, line, place


@gluon.jit
def load(
    matrix: Mapped,
    batch: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
    multicast: gl.constexpr = False,
) -> None:
    at = _coordinates(matrix, batch, row, col)
    if multicast:  # of the blocks that hold the same tile, the first fetches it for all
        compat.tma_load(
            matrix.tma.descriptor, at, barrier, tiles.as_block(matrix.tma, buffer), multicast=True
        )
    else:
        compat.tma_load(matrix.tma.descriptor, at, barrier, tiles.as_block(matrix.tma, buffer))


@gluon.jit
def own_part(matrix: Mapped, turn: Turn) -> gl.tuple:
    """The first line that this block fetches of a tile, and who gets it."""
    line = (turn.part * matrix.tma.descriptor.block_type.shape[2]) >> turn.part_bits
    if matrix.tma.descriptor.layout.swizzle_byte_width:
        return line, turn.receivers
    else:  # a plain tile is too small to share
        return line * 0, line * 0


@gluon.jit
def load_for_team(
    matrix: Mapped,
    batch: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    barrier: gl.tensor,
    ring: gl.tensor,
    index: gl.tensor,
    turn: Turn,
) -> None:
    """Fill tile `index` of the buffers at address `ring`. Blocks that need it each fetch a part for all."""
    block: gl.constexpr = matrix.tma.descriptor.block_type
    # A tile wholly past the last row is never used, and fetching real rows is faster than filling zeros.
    row = gl.where(row < matrix.tma.descriptor.shape[3 if matrix.transposed else 2], row, 0)
    at = _coordinates(matrix, batch, row, col)
    line, receivers = own_part(matrix, turn)
    ptx.load_for_team(matrix.tma, at, barrier, ring + index * block.nbytes, line, receivers)


@gluon.jit
def prefetch(matrix: Mapped, batch: gl.tuple, row: gl.tensor, col: gl.tensor) -> None:
    ptx.prefetch_tile(matrix.tma, _coordinates(matrix, batch, row, col))


@gluon.jit
def store(
    matrix: Mapped, batch: gl.tuple, row: gl.tensor, col: gl.tensor, buffer: gl.shared_memory_descriptor
) -> None:
    at = _coordinates(matrix, batch, row, col)
    compat.tma_store(matrix.tma.descriptor, at, tiles.as_block(matrix.tma, buffer))
