"""Scales that change along K. Their rows are too short or unaligned for TMA, so threads load them."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import ptx, tiles
from estoc.gemm import strided
from estoc.gemm.hopper import unpack
from estoc.gemm.problem import Encoding


class Scales(NamedTuple):
    matrix: strided.Strided
    block_rows: Any
    block_cols: Any
    per_step: Any  # in each row


def argument(encoding: Encoding, tile_k: int) -> Scales:
    """Scales of one byte are loaded as the widest words that their alignment allows."""
    matrix, (rows, cols) = encoding.scales, encoding.format.block
    counts = (matrix.shape[1], matrix.strides[0], *matrix.batch_strides, tile_k // cols)
    for size, dtype in ((4, torch.int32), (2, torch.int16)):
        packed = matrix.dtype.itemsize == 1 and matrix.base_aligned and matrix.strides[1] == 1
        if packed and not any(count % size for count in counts):
            length, pitch, outer, inner, _ = (count // size for count in counts)
            shape = (matrix.shape[0], length)
            matrix = replace(
                matrix, dtype=dtype, shape=shape, strides=(pitch, 1), batch_strides=(outer, inner)
            )
    return Scales(strided.argument(matrix, vectors=matrix.dtype == torch.int32), rows, cols, tile_k // cols)


@gluon.constexpr_function
def _loads(per_step: int, dtype: gl.dtype) -> int:
    return per_step if dtype == gl.float32 else per_step * 8 // dtype.primitive_bitwidth


@gluon.jit
def prefetch(
    scales: Scales, batch: gl.tuple, top: gl.tensor, rows: gl.constexpr, begin: gl.tensor, end: gl.tensor
) -> None:
    """Bring the scales of these K steps into the L2, from where one step's lead hides their loads."""
    dtype: gl.constexpr = scales.matrix.base.dtype.element_ty
    sector: gl.constexpr = 256 // dtype.primitive_bitwidth
    loads: gl.constexpr = _loads(scales.per_step, dtype)
    lines, lanes = tiles.indices(rows, 4, unpack.pair_layout())
    for left in range(begin * loads, end * loads, 4 * sector):
        across = gl.minimum(lanes * sector, end * loads - 1 - left)
        block = strided.Block(batch, top * 0, left, (top + lines) // scales.block_rows, across)
        ptx.prefetch(*strided.locate(scales.matrix, block))


@gluon.jit
def of_rows(scales: Scales, batch: gl.tuple, top: gl.tensor, rows: gl.constexpr, k: gl.tensor) -> gl.tensor:
    """What K step `k` needs for these rows, as it lies in memory."""
    count: gl.constexpr = _loads(scales.per_step, scales.matrix.base.dtype.element_ty)
    lines, across = tiles.indices(rows, count, unpack.shared_by_four(rows, count))
    block = strided.Block(batch, top * 0, k * count, (top + lines) // scales.block_rows, across)
    return strided.load(scales.matrix, block)


@gluon.jit
def of_columns(
    scales: Scales, batch: gl.tuple, left: gl.tensor, cols: gl.constexpr, block: gl.tensor
) -> gl.tensor:
    """One block's float32 scales for these columns of the sums: a row, or one number if they share it."""
    if scales.block_rows > 1:
        zero = block * 0
        return strided.load(scales.matrix, strided.Block(batch, left // scales.block_rows, block, zero, zero))
    else:
        lines = gl.arange(0, cols, gl.SliceLayout(0, tiles.wgmma_sums(cols)))[None, :]
        return strided.load(scales.matrix, strided.Block(batch, left, block, lines, gl.zeros_like(lines)))


@gluon.jit
def word(loaded: gl.tensor, index: gl.constexpr) -> gl.tuple:
    """A column of words that hold the one-byte scale number `index`, in half `half_of(loaded, index)`."""
    columns = tiles.column_chunks(loaded, 1, unpack.pair_layout())
    if loaded.dtype == gl.uint8:
        first: gl.constexpr = index // 2 * 2
        return columns[first].to(gl.uint32) | (columns[first + 1].to(gl.uint32) << 8)
    elif loaded.dtype == gl.int16:
        return columns[index // 2].to(gl.uint16).to(gl.uint32)
    else:
        return columns[index // 4].to(gl.uint32)


@gluon.constexpr_function
def half_of(dtype: gl.dtype, index: int) -> int:
    return index // 2 % 2 if dtype == gl.int32 else 0


@gluon.jit
def for_sums(loaded: gl.tensor, index: gl.constexpr) -> gl.tensor:
    """Scale number `index` of `of_rows`, as a column of float32."""
    if loaded.dtype == gl.float32:
        return tiles.column_chunks(loaded, 1, unpack.pair_layout())[index]
    else:
        both = unpack.e8m0_scales(word(loaded, index), half_of(loaded.dtype, index))
        return (both & 0xFFFF0000 if index % 2 else both << 16).to(gl.float32, bitcast=True)
