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
from estoc.device import passes
from estoc.device.divide import Divisor, divide_with_rest, divisor
from estoc.formats import codes, pieces
from estoc.formats.catalog import E8M0, Format
from estoc.formats.elements import E4M3
from estoc.formats.pieces import Place, Rows, Walk, Work
from estoc.runtime.launch import Int, Launch, Pointer

_LONGEST_HELD = 32768  # elements of a row that one block keeps in registers
_PEAK_WORK, _PEAK_BLOCKS = Work(8, 8, 8), 4  # the latter for each SM
_TYPES = {torch.float16: gl.float16, torch.bfloat16: gl.bfloat16, torch.float32: gl.float32}
_INFINITY = gl.constexpr(0x7F800000)


class Source(NamedTuple):
    rows: Rows
    dtype: Any
    paired: Any  # held as words of two elements until they are divided, which halves their registers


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


def _work(format: Format, k: int, dtype: torch.dtype) -> Work:
    """Chosen on an H100. A piece of 16 shares the cost of a scale, and packs into whole words."""
    if format.block[0] > 1:
        return Work(8, 8, 8)
    if format.block == (1, 0):
        length = min(_LONGEST_HELD, max(4096, 1 << (k - 1).bit_length()))
        warps = min(16, length // 512) if dtype.itemsize == 4 else max(4, length // 2048)
        return Work(8, length // (256 * warps), warps)
    return Work(16, 1, 8)


def launches(
    format: Format, shape: Sequence[int], stride: int, dtype: torch.dtype, aligned: bool, machine: Machine
) -> list[Launch]:
    """For a source of `shape` whose rows lie `stride` apart."""
    target, count, k, bits = machine.target, math.prod(shape[:-1]), shape[-1], format.element.bits
    work, (block_rows, width) = _work(format, k, dtype), format.block
    whole = aligned and k % 16 == 0 and stride * dtype.itemsize % 16 == 0
    if not width:
        width = min(work.elements, max(256, 1 << (k - 1).bit_length())) if block_rows else work.piece
    long, down = format.block == (1, 0) and k > width, -(-shape[-2] // 128)
    walk = pieces.walk(count, k, width, work, whole, target, long=long)
    paired = whole and dtype.itemsize == 2 and work.pieces_per_thread > 1
    unit = torch.int32 if paired else dtype
    step = stride * dtype.itemsize // unit.itemsize
    source = Source(pieces.rows(0, unit, step, 16 // unit.itemsize if whole else 1), _TYPES[dtype], paired)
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
    source: Source, overall: gl.tensor, counters: gl.tensor, walk: Walk, largest: gl.constexpr
) -> None:
    """The blocks pool their peaks in a counter. The last to arrive makes the scale and clears up."""
    passes.begin(walk.dependent)
    peaks = _peaks(walk, source, _load(walk, source, pieces.place(walk, gl.program_id(0))))
    for tile in range(
        gl.program_id(0) + gl.num_programs(0), gl.cdiv(walk.count, walk.lines), gl.num_programs(0)
    ):
        peaks = _larger(peaks, _peaks(walk, source, _load(walk, source, pieces.place(walk, tile))))
    # As integers, sizes keep their order and NaN is the greatest.
    gl.atomic_max(counters, _peak_of_all(peaks).to(gl.int32, bitcast=True) & 0x7FFFFFFF, sem="relaxed")
    if gl.atomic_add(counters + 1, 1, sem="acq_rel") == gl.num_programs(0) - 1:
        peak = gl.atomic_xchg(counters, 0, sem="relaxed")
        gl.atomic_xchg(counters + 1, 0, sem="relaxed")
        gl.store(overall, _ratio(peak.to(gl.float32, bitcast=True), largest))


@gluon.jit
def quantize_tiles(source: Source, data: Rows, scales: Scales, coding: codes.Coding, walk: Walk) -> None:
    passes.begin(walk.dependent)
    # A second reading starts with what the first left in the L2.
    tile = gl.num_programs(0) - 1 - gl.program_id(0) if scales.has_overall else gl.program_id(0)
    at = _square(walk, scales, tile) if scales.square else pieces.place(walk, tile)
    values = _load(walk, source, at)
    peaks = _peaks(walk, source, values)
    width: gl.constexpr = walk.pieces * walk.piece
    if scales.long:
        for left in range(width, walk.k, width):
            peaks = _larger(
                peaks, _peaks(walk, source, _load(walk, source, Place(at.row, at.col + left, at.inside)))
            )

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
            quads = _quads(walk, source, _load(walk, source, further), divisors, scales, coding)
            _store(walk, data, further, quads, coding)
    else:
        _store(walk, data, at, _quads(walk, source, values, divisors, scales, coding), coding)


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
def _load(walk: Walk, source: Source, at: Place) -> gl.tensor:
    count: gl.constexpr = walk.piece // (1 + source.paired)
    pointers, inside = pieces.locate(walk, source.rows, at, count, source.dtype.primitive_bitwidth)
    return gl.load(pointers, inside, 0)


@gluon.jit
def _floats(walk: Walk, source: Source, loaded: gl.tensor) -> gl.tensor:
    values = loaded
    if source.paired and source.dtype == gl.bfloat16:  # ptxas would take 16-bit halves apart far too early
        pairs = gl.join(loaded << 16, loaded & -0x10000).to(gl.float32, bitcast=True)
        values = gl.reshape(pairs, [walk.lines, walk.pieces, walk.piece])
    elif source.paired:
        values = codes.unpack(loaded, 16, 2).to(gl.int16).to(gl.float16, bitcast=True)
    layout: gl.constexpr = pieces.layout(walk.pieces, walk.warps, walk.piece)
    return gl.convert_layout(values, layout, assert_trivial=True).to(gl.float32)


@gluon.jit
def _larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@gluon.jit
def _peaks(walk: Walk, source: Source, loaded: gl.tensor) -> gl.tensor:
    if source.paired:  # each shift drops a sign, and leaves that element's size on top
        words = loaded.to(gl.uint32, bitcast=True)
        sizes = gl.reduce(gl.maximum(words << 1, words << 17), 2, _larger) >> 17
        flat: gl.constexpr = gl.SliceLayout(2, pieces.layout(walk.pieces, walk.warps, walk.piece))
        sizes = gl.convert_layout(sizes, flat, assert_trivial=True)
        return sizes.to(gl.int16).to(source.dtype, bitcast=True).to(gl.float32)
    else:
        return gl.reduce(gl.abs(loaded.to(gl.float32)), 2, _larger)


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
def _quads(
    walk: Walk, source: Source, loaded: gl.tensor, divisors: gl.tensor, scales: Scales, coding: codes.Coding
) -> gl.tensor:
    if scales.top_power > 0:  # powers of two, of which 2^-127 has an exponent field of zero
        inverse = ((254 - (divisors.to(gl.int32, bitcast=True) >> 23)) << 23).to(gl.float32, bitcast=True)
        quotients = _floats(walk, source, loaded) * (inverse * coding.shrink)[:, :, None]
    else:
        ready = codes.ready_to_divide(divisors, coding.shrink)
        quotients = codes.divide(_floats(walk, source, loaded), ready)
    layout: gl.constexpr = pieces.layout(walk.pieces, walk.warps, walk.piece // 4)
    quads = gl.convert_layout(codes.encode_four(_fours(quotients), coding), layout, assert_trivial=True)
    return gl.where(pieces.spread(walk, _is_finite(divisors), walk.piece // 4), quads, 0)


@gluon.jit
def _fours(tile: gl.tensor) -> gl.tuple:
    """The first, second, third and fourth of every four along the last axis."""
    even, odd = gl.split(gl.reshape(tile, [tile.shape[0], tile.shape[1], tile.shape[2] // 4, 2, 2]))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return first, second, third, fourth


@gluon.jit
def _store(walk: Walk, data: Rows, at: Place, quads: gl.tensor, coding: codes.Coding) -> None:
    count: gl.constexpr = walk.piece // 4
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
