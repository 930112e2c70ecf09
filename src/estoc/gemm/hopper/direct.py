"""The MMA step for operands that the tensor cores read and sum as they are."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.device import tiles
from estoc.gemm import scheduler
from estoc.gemm.hopper import ring as rings


@gluon.jit
def multiply(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    work: scheduler.Work,
    first: gl.tensor,
    consumer: gl.constexpr,
    chunk_cols: gl.constexpr,
) -> gl.tuple:
    """One step's MMAs stay in flight."""
    pieces: gl.constexpr = len(mainloop.b)
    end = first + (work.k_end - work.k_begin)
    sums: gl.tuple = ()
    for piece in gl.static_range(pieces):
        sums += (hopper.warpgroup_mma_init(tiles.wgmma_zeros(mainloop.rows, mainloop.widths[piece])),)
    for step in range(first, end):
        stage = rings.wait(ring, step)
        a = rings.a_tile(mainloop, ring, 0, stage, consumer)
        issued: gl.tuple = ()
        for piece in gl.static_range(pieces):
            b = rings.b_tile(mainloop, ring, piece, stage)
            issued += (hopper.warpgroup_mma(a, b, sums[piece], is_async=True),)
        sums = issued
        hopper.warpgroup_mma_wait(pieces, sums)
        rings.release(mainloop, ring, step - 1, step > first)
    rings.pass_turn(mainloop, ring, consumer)
    chunks: gl.tuple = ()
    for piece in gl.static_range(pieces):
        done = hopper.warpgroup_mma_wait(0, (sums[piece],))
        chunks += tiles.column_chunks(done, chunk_cols, tiles.wgmma_sums(chunk_cols))
    rings.release(mainloop, ring, end - 1)
    return chunks
