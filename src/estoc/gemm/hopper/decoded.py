"""The MMA step for a quantised weight, which is operand `a`, times 16-bit activations.

A chunk of the weight is decoded in registers while the last chunk's MMAs run. Block scales go into the
weights where the product is exact in 16 bits: NVFP4's always, and powers of two in bfloat16. Other scales
multiply each block's float32 sums.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.device import pairs, tiles
from estoc.gemm import scheduler
from estoc.gemm.hopper import ring as rings
from estoc.gemm.hopper import scales, unpack


class Weight(NamedTuple):
    code: unpack.Code
    scales: Any
    chunk: Any  # of K
    scaled: Any  # whether it has block scales
    scales_sums: Any
    e4m3_scales: Any
    prefetch: Any
    by_byte: Any


@gluon.constexpr_function
def _headroom(dtype: gl.dtype) -> int:
    """An e4m3 scale can make up this power of two of a decoded value's shortfall, and stay finite."""
    return dtype.exponent_bias - 9 if dtype == gl.bfloat16 else 7


@gluon.jit
def multiply(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    work: scheduler.Work,
    first: gl.tensor,
    consumer: gl.constexpr,
    chunk_cols: gl.constexpr,
) -> gl.tuple:
    sums: gl.tuple = ()
    for piece in gl.static_range(len(mainloop.b)):
        sums += (tiles.wgmma_zeros(mainloop.rows, mainloop.widths[piece]),)
    ahead = first
    if mainloop.format.scaled:
        ahead = scales.of_rows(mainloop.format.scales, work.batch, work.row, mainloop.rows, work.k_begin)
        if mainloop.format.prefetch:
            scales.prefetch(
                mainloop.format.scales, work.batch, work.row, mainloop.rows, work.k_begin, work.k_end
            )
    for k in range(work.k_begin, work.k_end):
        loaded, step = ahead, first + (k - work.k_begin)
        if mainloop.format.scaled:
            ahead = scales.of_rows(mainloop.format.scales, work.batch, work.row, mainloop.rows, k + 1)
        sums = _step(mainloop, ring, rings.wait(ring, step), consumer, loaded, sums)
        rings.release(mainloop, ring, step)
    rings.pass_turn(mainloop, ring, consumer)
    if mainloop.format.e4m3_scales:
        dtype: gl.constexpr = ring.b[0].dtype
        rest: gl.constexpr = 1 << mainloop.format.code.shortfall - _headroom(dtype)
        sums = [each * rest for each in sums]
    return rings.as_chunks(sums, chunk_cols)


@gluon.jit
def _step(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    stage: gl.tensor,
    consumer: gl.constexpr,
    loaded: gl.tensor,
    sums: gl.tuple,
) -> gl.tuple:
    dtype: gl.constexpr = ring.b[0].dtype
    chunk: gl.constexpr = mainloop.format.chunk
    span: gl.constexpr = mainloop.format.scales.block_cols if mainloop.format.scales_sums else mainloop.tile_k
    packed = rings.a_tile(mainloop, ring, 0, stage, consumer)
    values = _decode(mainloop.format, packed, loaded, 0, dtype)
    for start in gl.static_range(0, mainloop.tile_k, chunk):
        if start % span == 0:
            parts = sums
        issued: gl.tuple = ()
        weights = unpack.operand(values, dtype)
        for piece in gl.static_range(len(sums)):
            layout = gl.convert_layout(
                weights, tiles.wgmma_operand(mainloop.widths[piece]), assert_trivial=True
            )
            b = rings.b_tile(mainloop, ring, piece, stage)
            if chunk < mainloop.tile_k:
                b = b.slice(start, chunk)
            issued += (
                hopper.warpgroup_mma(
                    layout,
                    b,
                    parts[piece],
                    use_acc=not mainloop.format.scales_sums or start % span > 0,
                    is_async=True,
                ),
            )
        if start + chunk < mainloop.tile_k:
            values = _decode(mainloop.format, packed, loaded, start + chunk, dtype)
        # Naming the next values here keeps their decoding ahead of the wait.
        parts = hopper.warpgroup_mma_wait(0, issued + (values,))[: len(sums)]
        if not mainloop.format.scales_sums:
            sums = parts
        elif (start + chunk) % span == 0:
            scale = scales.for_sums(loaded, start // span)
            added: gl.tuple = ()
            for piece in gl.static_range(len(sums)):
                added += (gl.fma(parts[piece], tiles.like(scale, parts[piece]), sums[piece]),)
            sums = added
    return sums


@gluon.jit
def _decode(
    weight: Weight,
    packed: gl.shared_memory_descriptor,
    loaded: gl.tensor,
    start: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tensor:
    """The pairs of one chunk."""
    bits: gl.constexpr = weight.code.bits
    if not weight.by_byte:
        columns = unpack.words(packed, start * bits // 32, weight.chunk * bits // 32)
    groups: gl.tuple = ()
    for offset in gl.static_range(0, weight.chunk, 8):
        if weight.by_byte:
            byte = packed.slice((start + offset) // 2, 4, 1).load(unpack.pair_layout())
            values = unpack._from_nibbles(byte.to(gl.int8, bitcast=True).to(gl.int32).to(gl.uint32), dtype)
        else:
            values = unpack.decode(weight.code, columns, offset // 8, dtype)
        groups += (_scaled(weight, values, loaded, start + offset, dtype),)
    return tiles.side_by_side(groups, unpack.pair_layout())


@gluon.jit
def _scaled(
    weight: Weight, values: gl.tensor, loaded: gl.tensor, k: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    if weight.code.shortfall > 0 and not weight.e4m3_scales:
        values = pairs.times(values, unpack.power(weight.code.shortfall, dtype), 0, dtype)
    if weight.scaled and not weight.scales_sums:
        index: gl.constexpr = k // weight.scales.block_cols
        half: gl.constexpr = scales.half_of(loaded.dtype, index)
        if weight.e4m3_scales:
            both = unpack.e4m3_scales(scales.word(loaded, index), half, _headroom(dtype), dtype)
        else:
            both = unpack.e8m0_scales(scales.word(loaded, index), half)
        values = pairs.times(values, both, index % 2, dtype)
    return values
