"""The MMA steps for a 2:4 operand on Hopper. Sums are held as column chunks for each 64 rows."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import compat, sparse_wgmma, tiles
from estoc.gemm import scheduler
from estoc.gemm.hopper import ring as rings


class Format(NamedTuple):
    tile: sparse_wgmma.Tile
    interval: Any  # steps between promotions


@gluon.jit
def _addresses(mainloop: rings.Mainloop, ring: rings.Ring) -> gl.tuple:
    metadata = compat.shared_address(ring.a[1]) + sparse_wgmma.metadata_offset(mainloop.format.tile)
    return compat.shared_address(ring.a[0]), compat.shared_address(ring.b[0]), metadata


@gluon.jit
def _start(
    mainloop: rings.Mainloop,
    addresses: gl.tuple,
    stage: gl.tensor,
    consumer: gl.constexpr,
    half: gl.constexpr,
    sums: gl.tuple,
    keep: gl.tensor,
) -> gl.tuple:
    slot = stage * mainloop.sharers + consumer % mainloop.sharers
    values = addresses[0] + slot * mainloop.a[0].matrix.tma.descriptor.block_type.nbytes
    dense = addresses[1] + stage * (mainloop.cols * mainloop.format.tile.line_bytes)
    metadata = addresses[2] + slot * mainloop.a[1].matrix.tma.descriptor.block_type.nbytes
    return sparse_wgmma.start(mainloop.format.tile, sums, values, dense, metadata, half, keep)


@gluon.jit
def _zeros(mainloop: rings.Mainloop, chunk_cols: gl.constexpr) -> gl.tuple:
    dtype: gl.constexpr = gl.int32 if mainloop.format.tile.dense == gl.int8 else gl.float32
    halves: gl.tuple = ()
    for _half in gl.static_range(mainloop.rows // 64):
        chunks: gl.tuple = ()
        for _chunk in gl.static_range(mainloop.cols // chunk_cols):
            chunks += (gl.zeros([64, chunk_cols], dtype, tiles.wgmma_sums(chunk_cols)),)
        halves += (chunks,)
    return halves


@gluon.jit
def _stacked(halves: gl.tuple) -> gl.tuple:
    """This only renames registers."""
    if len(halves) == 1:
        return halves[0]
    else:
        cols: gl.constexpr = halves[0][0].shape[1]
        chunks: gl.tuple = ()
        for index in gl.static_range(len(halves[0])):
            both = gl.reshape(gl.permute(gl.join(halves[0][index], halves[1][index]), [2, 0, 1]), [128, cols])
            chunks += (gl.convert_layout(both, tiles.wgmma_sums(cols), assert_trivial=True),)
        return chunks


@gluon.jit
def multiply(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    work: scheduler.Work,
    first: gl.tensor,
    consumer: gl.constexpr,
    chunk_cols: gl.constexpr,
) -> gl.tuple:
    """An MMA holds its metadata's register until it ends. So one half of a step runs while the next loads."""
    addresses, sums, always = _addresses(mainloop, ring), _zeros(mainloop, chunk_cols), True
    pending: gl.constexpr = 1 if mainloop.stages > 3 else 0  # a short ring cannot spare a stage for it
    end = first + (work.k_end - work.k_begin)
    for step in range(first, end):
        stage = rings.wait(ring, step)
        upper = _start(mainloop, addresses, stage, consumer, 0, sums[0], always)
        lower = sparse_wgmma.wait(1, sums[1] if len(sums) == 2 else upper)
        lower = _start(mainloop, addresses, stage, consumer, 1, lower, always)
        if pending:
            rings.release(mainloop, ring, step - 1, step > first)
        lower = sparse_wgmma.wait(pending, lower)
        sums = (sparse_wgmma.wait(pending, upper), lower) if len(sums) == 2 else (lower,)
        if not pending:
            rings.release(mainloop, ring, step)
    rings.pass_turn(mainloop, ring, consumer)
    sums = [sparse_wgmma.wait(0, each) for each in sums]
    if pending:
        rings.release(mainloop, ring, end - 1)
    return _stacked(sums)


@gluon.jit
def multiply_promoting(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    work: scheduler.Work,
    first: gl.tensor,
    consumer: gl.constexpr,
    chunk_cols: gl.constexpr,
) -> gl.tuple:
    """The tensor cores keep only about 14 bits of an FP8 sum, so it is often added to float32 registers."""
    addresses, totals, always = _addresses(mainloop, ring), _zeros(mainloop, chunk_cols)[0], True
    parts, last = totals, first + (work.k_end - work.k_begin) - 1
    for step in range(first, last + 1):
        stage, lap = rings.wait(ring, step), (step - first) & (mainloop.format.interval - 1)
        parts = _start(mainloop, addresses, stage, consumer, 0, parts, lap != 0)
        parts = sparse_wgmma.wait(0, _start(mainloop, addresses, stage, consumer, 1, parts, always))
        rings.release(mainloop, ring, step)
        if (lap == mainloop.format.interval - 1) | (step == last):
            added: gl.tuple = ()
            for index in gl.static_range(len(parts)):
                added += (totals[index] + parts[index],)
            totals = added
    rings.pass_turn(mainloop, ring, consumer)
    return totals
