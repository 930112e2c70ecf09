"""The MMA step for FP8 operands. The tensor cores keep only about 14 bits of an FP8 sum, so after every
128 of K it is added to float32 registers, times that block's scales. Meanwhile the other consumer multiplies.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.device import tiles
from estoc.gemm import scheduler
from estoc.gemm.hopper import ring as rings
from estoc.gemm.hopper import scales

INTERVAL = gl.constexpr(128)


class Blocks(NamedTuple):
    a: Any  # its scales
    b: Any
    scales_a: Any  # whether it has any
    scales_b: Any


@gluon.jit
def multiply(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    work: scheduler.Work,
    first: gl.tensor,
    consumer: gl.constexpr,
    chunk_cols: gl.constexpr,
) -> gl.tuple:
    sums = rings.zeros(mainloop, depth=32)
    ahead = _scales(mainloop, work, work.k_begin)
    stage = rings.wait(ring, first)
    for k in range(work.k_begin, work.k_end):
        loaded, step = ahead, first + (k - work.k_begin)
        for block in gl.static_range(mainloop.tile_k // INTERVAL):
            a = rings.a_tile(mainloop, ring, 0, stage, consumer)
            if mainloop.tile_k > INTERVAL:
                a = a.slice(block * INTERVAL, INTERVAL, 1)
            added: gl.tuple = ()
            for piece in gl.static_range(len(sums)):
                b = rings.b_tile(mainloop, ring, piece, stage)
                if mainloop.tile_k > INTERVAL:
                    b = b.slice(block * INTERVAL, INTERVAL)
                part = hopper.warpgroup_mma(a, b, gl.zeros_like(sums[piece]), use_acc=False, is_async=True)
                # A step's bookkeeping is done under its MMAs. Between them it would stall the tensor cores.
                if block + piece == 0:
                    rings.release(mainloop, ring, step - 1, step > first)
                    ahead = _scales(mainloop, work, k + 1)
                if (block + 1) * INTERVAL == mainloop.tile_k and piece + 1 == len(sums):
                    stage = rings.wait(ring, step + 1, k + 1 < work.k_end)
                part = hopper.warpgroup_mma_wait(0, (part,))
                # Waiting on the total keeps its additions ahead of the next MMA, which needs their registers.
                total = _add(mainloop, sums[piece], part, loaded, block, piece)
                added += (hopper.warpgroup_mma_wait(0, (total,)),)
            sums = added
    rings.release(mainloop, ring, first + (work.k_end - work.k_begin) - 1)
    rings.pass_turn(mainloop, ring, consumer)
    return rings.as_chunks(sums, chunk_cols)


@gluon.jit
def _scales(mainloop: rings.Mainloop, work: scheduler.Work, k: gl.tensor) -> gl.tuple:
    """Those of b for each block and piece of a step, and then those of a."""
    blocks: gl.constexpr = mainloop.tile_k // INTERVAL
    loaded: gl.tuple = ()
    if mainloop.format.scales_b:
        for block in gl.static_range(blocks):
            for piece in gl.static_range(len(mainloop.b)):
                left = work.col + mainloop.b[piece].offset
                loaded += (
                    scales.of_columns(
                        mainloop.format.b, work.batch, left, mainloop.widths[piece], k * blocks + block
                    ),
                )
    if mainloop.format.scales_a:
        return loaded + (scales.of_rows(mainloop.format.a, work.batch, work.row, mainloop.rows, k),)
    else:
        return loaded + (k,)


@gluon.jit
def _add(
    mainloop: rings.Mainloop,
    total: gl.tensor,
    part: gl.tensor,
    loaded: gl.tuple,
    block: gl.constexpr,
    piece: gl.constexpr,
) -> gl.tensor:
    if mainloop.format.scales_a or mainloop.format.scales_b:
        scale = 1.0
        if mainloop.format.scales_a:
            scale = tiles.like(scales.columns(loaded[len(loaded) - 1])[block], part)
        if mainloop.format.scales_b:
            scale *= tiles.like(loaded[block * len(mainloop.b) + piece], part)
        return gl.fma(part, scale, total)
    else:
        return total + part
