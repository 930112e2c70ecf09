"""The MMA step for operands that the tensor cores read and sum as they are."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.device import wgmma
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
    dtype: gl.constexpr = ring.a[0].dtype
    wide: gl.constexpr = gl.int32 if dtype.is_int() else gl.float32
    end = first + (work.k_end - work.k_begin)
    zeros = rings.zeros(mainloop, wide, 256 // dtype.primitive_bitwidth)
    sums = [hopper.warpgroup_mma_init(each) for each in zeros]
    for step in range(first, end):
        stage = rings.wait(ring, step)
        a = rings.a_tile(mainloop, ring, 0, stage, consumer)
        issued: gl.tuple = ()
        for piece in gl.static_range(pieces):
            b = rings.b_tile(mainloop, ring, piece, stage)
            issued += (wgmma.issue(a, b, sums[piece]),)
        sums = issued
        hopper.warpgroup_mma_wait(pieces, sums)
        rings.release(mainloop, ring, step - 1, step > first)
    rings.pass_turn(mainloop, ring, consumer)
    done = [hopper.warpgroup_mma_wait(0, (each,)) for each in sums]
    rings.release(mainloop, ring, end - 1)
    return rings.as_chunks(done, chunk_cols)


@gluon.jit
def through_registers(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    work: scheduler.Work,
    first: gl.tensor,
    consumer: gl.constexpr,
    chunk_cols: gl.constexpr,
) -> gl.tuple:
    """For a TF32 operand `a` that lies across K. While threads turn it, the other consumer multiplies."""
    sums = rings.zeros(mainloop, depth=8)
    for step in range(first, first + (work.k_end - work.k_begin)):
        stage = rings.wait(ring, step)
        a = rings.a_tile(mainloop, ring, 0, stage, consumer).load(
            gl.DotOperandLayout(0, sums[0].type.layout, 1)
        )
        issued: gl.tuple = ()
        for piece in gl.static_range(len(sums)):
            own = gl.convert_layout(
                a, gl.DotOperandLayout(0, sums[piece].type.layout, 1), assert_trivial=True
            )
            b = rings.b_tile(mainloop, ring, piece, stage)
            issued += (hopper.warpgroup_mma(own, b, sums[piece], is_async=True),)
        sums = hopper.warpgroup_mma_wait(0, issued + (a,))[: len(sums)]
        rings.release(mainloop, ring, step)
    rings.pass_turn(mainloop, ring, consumer)
    return rings.as_chunks(sums, chunk_cols)
