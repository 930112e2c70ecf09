"""The MMA step for split float32 on Hopper. Operand `b` comes in pieces, and `a` is cut in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.device import tiles
from estoc.gemm import scheduler
from estoc.gemm.hopper import ring as rings
from estoc.gemm.split import pieces, repair

_PARKING = gl.constexpr(512)  # of K


@gluon.jit
def multiply(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    work: scheduler.Work,
    first: gl.tensor,
    consumer: gl.constexpr,
    chunk_cols: gl.constexpr,
) -> gl.tuple:
    """The tensor cores truncate their sums, so they hold only one step's, and registers hold the total."""
    half: gl.constexpr = mainloop.cols // 2
    layout: gl.constexpr = tiles.wgmma_sums(half)
    part = rings.zeros(mainloop)[0]
    left, right = tiles.column_chunks(part, half, layout)
    parked = left.to(gl.int32)
    for k in range(work.k_begin, work.k_end):
        step = first + (k - work.k_begin)
        stage = rings.wait(ring, step)
        values = rings.a_tile(mainloop, ring, 0, stage, consumer).load(tiles.wgmma_operand(mainloop.cols))
        a = pieces.split(values, len(mainloop.b))
        issued = hopper.warpgroup_mma_init(part)
        for index in gl.static_range(len(mainloop.format.products)):
            b = rings.b_tile(mainloop, ring, mainloop.format.products[index][1], stage)
            issued = hopper.warpgroup_mma(
                a[mainloop.format.products[index][0]], b, issued, use_acc=index > 0, is_async=True
            )
        part = hopper.warpgroup_mma_wait(0, (issued,) + a)[0]
        rings.release(mainloop, ring, step)
        parts = tiles.column_chunks(part, half, layout)
        left, right = left + parts[0], right + parts[1]
        if (k + 1) & (_PARKING // mainloop.tile_k - 1) == 0:
            left, right, parked = _park(left, right, parked)
    high = _unpark(parked)
    total = tiles.side_by_side((left + high[0], right + high[1]), tiles.wgmma_sums(mainloop.cols))
    chunks = tiles.column_chunks(total, chunk_cols, tiles.wgmma_sums(chunk_cols))
    rows, cols = tiles.indices(mainloop.rows, chunk_cols, tiles.wgmma_sums(chunk_cols))
    return repair.finish(mainloop.format.repair, work, chunks, rows, cols)


@gluon.jit
def _park(left: gl.tensor, right: gl.tensor, parked: gl.tensor) -> gl.tuple:
    """Move the leading 8 bits of two totals into one register.

    What stays is small, so adding to it rounds little, however long K is. Carrying the remainder of each
    step, as `pieces.promote` does, costs a fifth of the speed here.
    """
    old = _unpark(parked)
    upper = (left + old[0]).to(gl.uint32, bitcast=True) & 0xFFFF0000
    parked = (upper | ((right + old[1]).to(gl.uint32, bitcast=True) >> 16)).to(gl.int32)
    new = _unpark(parked)
    return old[0] - new[0] + left, old[1] - new[1] + right, parked


@gluon.jit
def _unpark(parked: gl.tensor) -> gl.tuple:
    return (parked & -0x10000).to(gl.float32, bitcast=True), (parked << 16).to(gl.float32, bitcast=True)
