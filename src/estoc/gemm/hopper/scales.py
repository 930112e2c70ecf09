"""Scales that change along K. Threads load them, for their rows are often too short for TMA."""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import tiles
from estoc.gemm import gates, strided
from estoc.gemm.hopper import unpack
from estoc.gemm.problem import Encoding, Matrix


class Scales(NamedTuple):
    matrix: strided.Strided
    gate: gates.Gate  # of a weight whose rows are fetched woven
    block_rows: Any
    block_cols: Any
    loads: Any  # from each row, for one K step


def as_words(encoding: Encoding, tile_k: int) -> tuple[Matrix, int]:
    """Scales of one byte as the widest words that their alignment allows, and a row's words in a K step."""
    matrix, per_step = encoding.scales, tile_k // encoding.format.block[1]
    counts = (matrix.shape[1], matrix.strides[0], *matrix.batch_strides, per_step)
    if matrix.dtype.itemsize == 1 and matrix.base_aligned and matrix.strides[1] == 1:
        for dtype in (torch.int32, torch.int16):
            if not any(count % dtype.itemsize for count in counts):
                length, pitch, outer, inner, per_step = (count // dtype.itemsize for count in counts)
                return Matrix(
                    matrix.slot, dtype, (matrix.shape[0], length), (pitch, 1), (outer, inner)
                ), per_step
    return matrix, per_step


def argument(encoding: Encoding, tile_k: int, gate: gates.Gate = gates.NONE) -> Scales:
    matrix, loads = as_words(encoding, tile_k)
    return Scales(
        strided.argument(matrix, vectors=matrix.dtype == torch.int32), gate, *encoding.format.block, loads
    )


@gluon.jit
def _load(scales: Scales, batch: gl.tuple, lines: gl.tensor, left: gl.tensor, across: gl.tensor) -> gl.tensor:
    """Lines past the last read the last, since a mask for each would take registers."""
    lines = gl.minimum(lines // scales.block_rows, scales.matrix.rows - 1)
    pointers, _ = strided.locate(scales.matrix, strided.Block(batch, left * 0, left, lines, across))
    return gl.load(pointers, across < scales.matrix.cols - left, 0)


@gluon.jit
def of_rows(scales: Scales, batch: gl.tuple, top: gl.tensor, rows: gl.constexpr, k: gl.tensor) -> gl.tensor:
    """What K step `k` needs for these rows, as it lies in memory."""
    count: gl.constexpr = scales.loads
    lines, across = tiles.indices(rows, count, unpack.by_rows(rows, count, count))
    if scales.gate.run > 1 and scales.gate.axis == 0:
        top, lines = top >> 1, gates.unweave(scales.gate, lines)
    return _load(scales, batch, top + lines, k * count, across)


@gluon.jit
def of_columns(
    scales: Scales, batch: gl.tuple, left: gl.tensor, cols: gl.constexpr, block: gl.tensor
) -> gl.tensor:
    """One block's float32 scales for these columns of the sums: a row, or one number if they share it."""
    if scales.block_rows == 1:
        left = left + gl.arange(0, cols, gl.SliceLayout(0, tiles.wgmma_sums(cols)))[None, :]
    return _load(scales, batch, left, block, block * 0)


@gluon.jit
def columns(loaded: gl.tensor) -> gl.tuple:
    """A step's scales for some rows, as columns: of one float32, or of words that hold four bytes."""
    parts = tiles.column_chunks(loaded, 1, unpack.pair_layout())
    if loaded.dtype == gl.float32:
        return parts
    else:
        bits: gl.constexpr = loaded.dtype.primitive_bitwidth
        words: gl.tuple = ()
        for first in gl.static_range(0, len(parts), 32 // bits):
            word = parts[first].to(gl.uint32) & (1 << bits) - 1
            for part in gl.static_range(1, min(32 // bits, len(parts) - first)):
                word |= parts[first + part].to(gl.uint32) << part * bits
            words += (word,)
        return words


@gluon.jit
def for_sums(scales: gl.tuple, index: gl.constexpr) -> gl.tensor:
    """Scale number `index` of these columns, as float32."""
    if scales[0].dtype == gl.float32:
        return scales[index]
    else:
        both = unpack.e8m0_scales(scales[index // 4], index // 2 % 2)
        return (both & 0xFFFF0000 if index % 2 else both << 16).to(gl.float32, bitcast=True)
