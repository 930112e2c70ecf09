"""`quantize` as kernels, which give the bits that PyTorch's operators give in `quantize.py`.

The tensors of a call are the source, the codes, the scales, the tensor-wide scale and the counters.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.arch import Machine
from estoc.device.divide import Divisor, divide_with_rest, divisor
from estoc.formats import codes, pieces
from estoc.formats.catalog import E8M0, Format
from estoc.formats.elements import E4M3
from estoc.formats.pieces import Place, Rows, Walk, Work
from estoc.runtime.launch import Int, Launch, Pointer

_LONGEST_HELD = 32768  # elements of a row that one block keeps in registers
_PEAK_WORK, _PEAK_BLOCKS = Work(8, 8, 8), 4  # the latter for each SM
_INFINITY = gl.constexpr(0x7F800000)


class Scales(NamedTuple):
    base: Any
    overall: Any  # the tensor-wide scale
    e4m3: codes.Coding
    down: Divisor  # 128x128 blocks in one matrix
    height: Any  # of one matrix
    top_power: Any  # of two, in the element type
    has_overall: Any
    own: Any  # whether lines have scales of their own
    square: Any
    long: Any  # a row that is read twice


def _work(format: Format, k: int) -> Work:
    if format.block[0] > 1:
        return Work(8, 8, 8)
    if format.block == (1, 0):
        length = min(_LONGEST_HELD, max(4096, 1 << (k - 1).bit_length()))
        warps = max(4, length // 2048)
        return Work(16, length // (512 * warps), warps)
    return Work(16, 1, 8)


def launches(
    format: Format, shape: Sequence[int], stride: int, dtype: torch.dtype, aligned: bool, machine: Machine
) -> list[Launch]:
    """For a source of `shape` whose rows lie `stride` apart."""
    target, count, k, bits = machine.target, math.prod(shape[:-1]), shape[-1], format.element.bits
    work, (block_rows, width) = _work(format, k), format.block
    whole = aligned and k % 16 == 0 and stride * dtype.itemsize % 16 == 0
    if not width:
        width = min(work.elements, max(256, 1 << (k - 1).bit_length())) if block_rows else work.piece
    long, down = format.block == (1, 0) and k > width, -(-shape[-2] // 128)
    walk = pieces.walk(count, k, width, work, whole, target, long=long)
    source = pieces.rows(0, dtype, stride, 16 // dtype.itemsize if whole else 1)
    if not whole:
        data = pieces.rows(1, torch.uint8, format.element.row_bytes(k), 1)
    elif bits == 6:
        data = pieces.rows(1, torch.int32, k * 3 // 16, 1)
    else:
        data = pieces.rows(1, torch.int32 if bits == 8 else torch.int16, k // 4, 4)
    scales = Scales(
        base=Pointer(2, torch.float32 if format.scale_dtype == torch.float32 else torch.uint8),
        overall=Pointer(3, torch.float32),
        e4m3=codes.coding(E4M3, target),
        down=divisor(down),
        height=Int(shape[-2]),
        top_power=int(math.log2(format.element.largest)) if format.scale_dtype == E8M0 else 0,
        has_overall=format.has_global_scale or not block_rows,
        own=block_rows > 0,
        square=block_rows > 1,
        long=long,
    )
    blocks = math.prod(format.scale_shape(shape)) if scales.square else pieces.tiles(walk)
    args = (source, data, scales, codes.coding(format.element, target), walk)
    found = [Launch(quantize_tiles, args, target, blocks, work.warps, dependent=walk.dependent)]
    if scales.has_overall:
        walk = pieces.walk(count, k, _PEAK_WORK.piece, _PEAK_WORK, whole, target)
        largest = format.element.largest * (E4M3.largest if format.has_global_scale else 1.0)
        first = (source, scales.overall, Pointer(4, torch.int32), walk, largest)
        blocks = min(pieces.tiles(walk), _PEAK_BLOCKS * machine.sms)
        found.insert(
            0, Launch(find_overall_scale, first, target, blocks, walk.warps, dependent=walk.dependent)
        )
    return found


@gluon.jit
def find_overall_scale(
    source: Rows, overall: gl.tensor, counters: gl.tensor, walk: Walk, largest: gl.constexpr
) -> None:
    """The blocks pool their peaks in a counter. The last to arrive makes the scale and clears up."""
    pieces.begin(walk)
    peaks = _peaks(_load(walk, source, pieces.place(walk, gl.program_id(0))))
    for tile in range(
        gl.program_id(0) + gl.num_programs(0), gl.cdiv(walk.count, walk.lines), gl.num_programs(0)
    ):
        peaks = _larger(peaks, _peaks(_load(walk, source, pieces.place(walk, tile))))
    # As integers, sizes keep their order and NaN is the greatest.
    gl.atomic_max(counters, _peak_of_all(peaks).to(gl.int32, bitcast=True) & 0x7FFFFFFF, sem="relaxed")
    if gl.atomic_add(counters + 1, 1, sem="acq_rel") == gl.num_programs(0) - 1:
        peak = gl.atomic_xchg(counters, 0, sem="relaxed")
        gl.atomic_xchg(counters + 1, 0, sem="relaxed")
        gl.store(overall, _ratio(peak.to(gl.float32, bitcast=True), largest))


@gluon.jit
def quantize_tiles(source: Rows, data: Rows, scales: Scales, coding: codes.Coding, walk: Walk) -> None:
    pieces.begin(walk)
    # A second reading starts with what the first left in the L2.
    tile = gl.num_programs(0) - 1 - gl.program_id(0) if scales.has_overall else gl.program_id(0)
    at = _square(walk, scales, tile) if scales.square else pieces.place(walk, tile)
    values = _load(walk, source, at)
    peaks = _peaks(values)
    width: gl.constexpr = walk.pieces * walk.piece
    if scales.long:
        for left in range(width, walk.k, width):
            peaks = _larger(peaks, _peaks(_load(walk, source, Place(at.row, at.col + left, at.inside))))

    lines, _ = pieces.indices(walk)
    if scales.square:
        divisors = _ratio(_peak_of_all(peaks), coding.largest)
        gl.store(scales.base + tile, divisors)
    elif scales.own:
        stored, divisors = _scales(gl.reduce(peaks, 1, _larger)[:, None], scales, coding.largest)
        gl.store(scales.base + (tile * walk.lines + lines), stored, at.inside)
    else:
        divisors = gl.load(scales.overall)
    divisors, _ = gl.broadcast(divisors, lines)

    if scales.long:
        for left in range(0, walk.k, width):
            further = Place(at.row, at.col + left, at.inside)
            _store(walk, data, further, _load(walk, source, further), divisors, scales.top_power > 0, coding)
    else:
        _store(walk, data, at, values, divisors, scales.top_power > 0, coding)


@gluon.jit
def _square(walk: Walk, scales: Scales, tile: gl.tensor) -> Place:
    lines, cols = pieces.indices(walk)
    band, across = divide_with_rest(tile, walk.per_row)
    matrix, down = divide_with_rest(band, scales.down)
    row = down * walk.lines + lines
    return Place(
        matrix * scales.height + row, across * (walk.pieces * walk.piece) + cols, row < scales.height
    )


@gluon.jit
def _load(walk: Walk, source: Rows, at: Place) -> gl.tensor:
    bits: gl.constexpr = source.base.dtype.element_ty.primitive_bitwidth
    pointers, inside = pieces.locate(walk, source, at, walk.piece, bits)
    return gl.load(pointers, inside, 0)


@gluon.jit
def _larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@gluon.jit
def _peaks(values: gl.tensor) -> gl.tensor:
    if values.dtype == gl.float32:
        return gl.reduce(gl.abs(values), 2, _larger)
    else:  # as integers, so that the values stay packed in their registers until they are divided
        sizes = values.to(gl.int16, bitcast=True) & 0x7FFF
        return gl.reduce(sizes, 2, _larger).to(values.dtype, bitcast=True).to(gl.float32)


@gluon.jit
def _peak_of_all(peaks: gl.tensor) -> gl.tensor:
    return gl.reduce(gl.reduce(peaks, 1, _larger), 0, _larger)


@gluon.jit
def _is_finite(peaks: gl.tensor) -> gl.tensor:
    return peaks.to(gl.uint32, bitcast=True) < _INFINITY


@gluon.jit
def _ratio(peaks: gl.tensor, largest: gl.constexpr) -> gl.tensor:
    # Dividing zero would take the slow path.
    ratio = gl.maximum(gl.div_rn(gl.where(peaks == 0, largest, peaks), largest), 2.0**-126)
    return gl.where(_is_finite(peaks), ratio.to(gl.int32, bitcast=True), 0x7FC00000).to(
        gl.float32, bitcast=True
    )


@gluon.jit
def _scales(peaks: gl.tensor, scales: Scales, largest: gl.constexpr) -> gl.tuple:
    """As they are stored, and as the float32 that divides the values."""
    if scales.top_power > 0:
        power = gl.maximum((peaks.to(gl.int32, bitcast=True) >> 23) - scales.top_power, 0)
        stored = gl.where(_is_finite(peaks), power, 0xFF).to(gl.uint8)
        return stored, codes.decode_scales(stored, False)
    elif scales.has_overall:
        overall = gl.load(scales.overall)
        wanted = gl.where(peaks == 0, 1, gl.maximum(gl.div_rn(peaks, largest * overall), 2.0**-9))
        stored = codes.encode_four((wanted, wanted, wanted, wanted), scales.e4m3).to(gl.uint8)
        stored = gl.where(_is_finite(overall) | (peaks == 0), stored, 0)
        return stored, codes.decode(stored, scales.e4m3) * overall
    else:
        ratio = _ratio(peaks, largest)
        return ratio, ratio


@gluon.jit
def _divide(
    values: gl.tensor, divisors: gl.tensor, powers_of_two: gl.constexpr, shrink: gl.constexpr
) -> gl.tensor:
    if powers_of_two:  # 2^-127 has an exponent field of zero too
        inverse = (254 - (divisors.to(gl.int32, bitcast=True) >> 23)) << 23
        return values * (inverse.to(gl.float32, bitcast=True) * shrink)[:, :, None]
    else:
        return codes.divide(values, divisors, shrink)


@gluon.jit
def _fours(tile: gl.tensor) -> gl.tuple:
    """The first, second, third and fourth of every four along the last axis."""
    even, odd = gl.split(gl.reshape(tile, [tile.shape[0], tile.shape[1], tile.shape[2] // 4, 2, 2]))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return first, second, third, fourth


@gluon.jit
def _store(
    walk: Walk,
    data: Rows,
    at: Place,
    values: gl.tensor,
    divisors: gl.tensor,
    powers_of_two: gl.constexpr,
    coding: codes.Coding,
) -> None:
    count: gl.constexpr = walk.piece // 4
    quads = codes.encode_four(
        _fours(_divide(values.to(gl.float32), divisors, powers_of_two, coding.shrink)), coding
    )
    quads = gl.convert_layout(quads, pieces.layout(walk.pieces, walk.warps, count), assert_trivial=True)
    quads = gl.where(pieces.spread(walk, _is_finite(divisors), count), quads, 0)
    if not walk.whole:
        for byte in gl.static_range(coding.bits // 2):
            pointers, inside = pieces.locate(walk, data, at, count, coding.bits, byte)
            gl.store(pointers, (quads >> 8 * byte).to(gl.uint8), inside)
    elif coding.bits == 6:
        parts = _fours(quads)
        for index in gl.static_range(3):
            word = parts[index] >> 8 * index | parts[index + 1] << 24 - 8 * index
            word = gl.convert_layout(word, pieces.layout(walk.pieces, walk.warps, 1), assert_trivial=True)
            pointers, inside = pieces.locate(walk, data, at, 1, 6, index)
            gl.store(pointers, word.to(gl.int32), inside)
    else:
        pointers, inside = pieces.locate(walk, data, at, count, coding.bits)
        gl.store(pointers, quads.to(data.base.dtype.element_ty), inside)
