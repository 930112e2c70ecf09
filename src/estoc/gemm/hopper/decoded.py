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
    step: Any  # (mainloop, ring, step, consumer, the step's scales, sums) -> sums
    chunk: Any  # of K
    scaled: Any  # whether it has block scales
    fed: Any  # whether they come in the ring, as the second feed
    scales_sums: Any
    e4m3_scales: Any


@gluon.jit
def multiply(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    work: scheduler.Work,
    first: gl.tensor,
    consumer: gl.constexpr,
    chunk_cols: gl.constexpr,
) -> gl.tuple:
    sums = rings.zeros(mainloop)
    # A thread's load queues behind the whole ring's, so scales are better in the ring where TMA allows.
    by_threads: gl.constexpr = mainloop.format.scaled and not mainloop.format.fed
    ahead = first
    if by_threads:
        ahead = scales.of_rows(mainloop.format.scales, work.batch, work.row, mainloop.rows, work.k_begin)
    for k in range(work.k_begin, work.k_end):
        loaded, step = ahead, first + (k - work.k_begin)
        if by_threads:
            ahead = scales.of_rows(mainloop.format.scales, work.batch, work.row, mainloop.rows, k + 1)
        stage = rings.wait(ring, step)
        if mainloop.format.fed:
            tile = rings.a_tile(mainloop, ring, 1, stage, consumer)
            loaded = tile.load(unpack.by_rows(mainloop.rows, tile.shape[1], tile.shape[1]))
        own = scales.columns(loaded) if mainloop.format.scaled else (loaded,)
        sums = mainloop.format.step(mainloop, ring, step, consumer, own, sums)
        rings.release(mainloop, ring, step)
    rings.pass_turn(mainloop, ring, consumer)
    if mainloop.format.e4m3_scales:
        dtype: gl.constexpr = ring.b[0].dtype
        rest: gl.constexpr = 1 << mainloop.format.code.shortfall - unpack.headroom(dtype)
        sums = [each * rest for each in sums]
    return rings.as_chunks(sums, chunk_cols)


@gluon.jit
def by_wgmma(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    step: gl.tensor,
    consumer: gl.constexpr,
    own_scales: gl.tuple,
    sums: gl.tuple,
) -> gl.tuple:
    dtype: gl.constexpr = ring.b[0].dtype
    chunk: gl.constexpr = mainloop.format.chunk
    fresh: gl.constexpr = mainloop.format.scales_sums  # each block has sums of its own
    span: gl.constexpr = mainloop.format.scales.block_cols if fresh else mainloop.tile_k
    stage = rings.stage_of(ring, step)
    words = unpack.as_words(rings.a_tile(mainloop, ring, 0, stage, consumer))
    values = _decode(mainloop.format, words, own_scales, 0, dtype)
    if mainloop.alternates:
        rings.await_turn(ring, step, consumer)
    for start in gl.static_range(0, mainloop.tile_k, chunk):
        if start % span == 0:
            parts = sums
        issued: gl.tuple = ()
        for piece in gl.static_range(len(sums)):
            a = unpack.operand(values, dtype, tiles.wgmma_operand(mainloop.widths[piece]))
            b = rings.b_tile(mainloop, ring, piece, stage)
            if chunk < mainloop.tile_k:
                b = b.slice(start, chunk)
            issued += (
                hopper.warpgroup_mma(
                    a, b, parts[piece], use_acc=not fresh or start % span > 0, is_async=True
                ),
            )
        if start + chunk < mainloop.tile_k:
            values = _decode(mainloop.format, words, own_scales, start + chunk, dtype)
        elif mainloop.alternates:
            rings.end_turn(ring, consumer)
        # Naming the next values here keeps their decoding ahead of the wait.
        parts = hopper.warpgroup_mma_wait(0, issued + (values,))[: len(sums)]
        if not fresh:
            sums = parts
        elif (start + chunk) % span == 0:
            scale = scales.for_sums(own_scales, start // span)
            added: gl.tuple = ()
            for piece in gl.static_range(len(sums)):
                added += (gl.fma(parts[piece], tiles.like(scale, parts[piece]), sums[piece]),)
            sums = added
    return sums


@gluon.jit
def _decode(
    weight: Weight,
    words: gl.shared_memory_descriptor,
    own_scales: gl.tuple,
    start: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tensor:
    """The pairs of one chunk."""
    bits: gl.constexpr = weight.code.bits
    columns = unpack.columns_of(words, start * bits // 32, weight.chunk * bits // 32)
    groups: gl.tuple = ()
    for offset in gl.static_range(0, weight.chunk, 8):
        low, high = columns[offset * bits // 32], columns[((offset + 8) * bits - 1) // 32]
        values = unpack.decode(weight.code, low, high, offset * bits % 32, dtype)
        if weight.scaled and not weight.scales_sums:
            word = own_scales[(start + offset) // weight.scales.block_cols // 4]
            groups += (scaled(weight, values, word, (start + offset) // weight.scales.block_cols % 4, dtype),)
        else:
            groups += (unpack.full_size(weight.code, values, dtype),)
    return tiles.side_by_side(groups, unpack.pair_layout())


@gluon.jit
def scaled(
    weight: Weight, values: gl.tensor, word: gl.tensor, byte: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    """Decoded pairs times the scale in that byte of `word`."""
    if weight.e4m3_scales:
        return pairs.times(values, unpack.e4m3_scales(word, byte // 2, dtype), byte % 2, dtype)
    else:
        values = unpack.full_size(weight.code, values, dtype)
        return pairs.times(values, unpack.e8m0_scales(word, byte // 2), byte % 2, dtype)
