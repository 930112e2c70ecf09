"""`Quantized.dequantize` as a kernel, of the codes, the scales, the global scale and the result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.arch import Target
from estoc.device import passes
from estoc.device.divide import Divisor, divide_with_rest, divisor
from estoc.formats import codes, pieces
from estoc.formats.catalog import Format
from estoc.formats.pieces import Place, Rows, Walk, Work
from estoc.runtime.launch import Int, Launch, Pointer


class Scales(NamedTuple):
    blocks: Rows
    overall: Rows
    height: Divisor  # of one matrix
    down: Any  # rows of scales in one matrix
    block_rows: Any
    block_cols: Any
    has_overall: Any
    divides: Any


def _work(dtype: torch.dtype) -> Work:
    return Work(16 // dtype.itemsize, 2, 8)  # a piece of the result is one vector


def launch(
    format: Format,
    shape: Sequence[int],
    parts: Sequence[Tensor],
    divides: bool,
    dtype: torch.dtype,
    target: Target,
) -> Launch:
    """`parts` are matrices, each contiguous along its rows."""
    (data, scales, overall), bits, work = parts, format.element.bits, _work(dtype)
    height, k = shape[-2:]
    pitch, size = data.stride(0), work.piece * bits // 8
    whole = k % work.piece == 0 and (bits == 6 or (data.data_ptr() % 16 == 0 and pitch % size == 0))
    if whole and bits != 6:
        source = Rows(
            Pointer(0, torch.int32 if bits == 8 else torch.int16), Int(pitch * 2 // bits, work.piece // 4, 64)
        )
    else:
        source = pieces.rows(0, torch.uint8, pitch, 1)
    (block_rows, block_cols), stored = (
        format.block,
        torch.uint8 if scales.element_size() == 1 else torch.float32,
    )
    argument = Scales(
        blocks=pieces.rows(1, stored, scales.stride(0) if block_rows else 0, 1),
        overall=pieces.rows(2, torch.float32 if format.has_global_scale else stored, _step(overall), 1),
        height=divisor(height),
        down=Int(-(-height // (block_rows or 1))),
        block_rows=block_rows,
        block_cols=block_cols,
        has_overall=format.has_global_scale,
        divides=divides,
    )
    walk = pieces.walk(data.shape[0], k, work.piece, work, whole, target)
    result = pieces.rows(3, dtype, k, work.piece if whole else 1)
    args = (source, result, argument, codes.coding(format.element, target), walk)
    return Launch(dequantize_tiles, args, target, pieces.tiles(walk), work.warps, dependent=walk.dependent)


def _step(column: Tensor) -> int:
    return column.stride(0) if column.shape[0] > 1 else 0


@gluon.jit
def dequantize_tiles(data: Rows, result: Rows, scales: Scales, coding: codes.Coding, walk: Walk) -> None:
    passes.begin(walk.dependent)
    at = pieces.place(walk, gl.program_id(0))
    found = codes.unpack(_quads(walk, data, at, coding.bits), coding.bits, 4)
    found = gl.convert_layout(found, pieces.layout(walk.pieces, walk.warps, walk.piece), assert_trivial=True)
    values = codes.decode(found, coding) * _block_scales(scales, at)[:, :, None]
    if scales.has_overall:
        overall = gl.load(scales.overall.base + at.row.to(gl.int64) * scales.overall.stride, at.inside, 1)
        if not scales.divides:
            values *= overall[:, :, None]
        elif gl.min(gl.min(((overall > 2.0**-100) & (overall < 2.0**100)).to(gl.int32), 1), 0) == 1:
            values = codes.divide(values, codes.ready_to_divide(overall))
        else:
            values = gl.div_rn(values, overall[:, :, None])
    dtype: gl.constexpr = result.base.dtype.element_ty
    pointers, inside = pieces.locate(walk, result, at, walk.piece, dtype.primitive_bitwidth)
    gl.store(pointers, values.to(dtype), inside)


@gluon.jit
def _quads(walk: Walk, data: Rows, at: Place, bits: gl.constexpr) -> gl.tensor:
    pointers, inside = pieces.locate(walk, data, at, walk.piece // 4, bits)
    quads = gl.load(pointers, inside, 0)
    if quads.dtype == gl.uint8:
        quads = quads.to(gl.int32)
        for byte in gl.static_range(1, bits // 2):
            pointers, inside = pieces.locate(walk, data, at, walk.piece // 4, bits, byte)
            quads |= gl.load(pointers, inside, 0).to(gl.int32) << 8 * byte
    return quads


@gluon.jit
def _block_scales(scales: Scales, at: Place) -> gl.tensor:
    row = at.row
    if scales.block_rows > 1:
        matrix, row = divide_with_rest(row, scales.height)
        row = matrix * scales.down + row // scales.block_rows
    pointers = scales.blocks.base + row.to(gl.int64) * scales.blocks.stride
    if scales.block_cols > 0:
        pointers += at.col.to(gl.uint32) // scales.block_cols
    return codes.decode_scales(gl.load(pointers, at.inside, 0), scales.has_overall)
