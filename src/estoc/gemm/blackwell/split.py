"""The MMA step for float32 in bfloat16 pieces. Each side has a feed for each piece."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from estoc.gemm import scheduler
from estoc.gemm.blackwell import ring as rings
from estoc.gemm.split import repair
from estoc.gemm.split.format import Format


@gluon.jit
def multiply(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    stage: gl.tensor,
    sums: blackwell.tensor_memory_descriptor,
    adds: gl.tensor,
) -> None:
    for index in gl.static_range(len(mainloop.step.format.products)):
        a = rings.a_tile(mainloop, ring, mainloop.step.format.products[index][0], stage)
        b = rings.b_tile(mainloop, ring, mainloop.step.format.products[index][1], stage)
        blackwell.tcgen05_mma(a, b, sums, use_acc=index > 0 or adds)


@gluon.jit
def amend(
    format: Format, work: scheduler.Work, chunks: gl.tuple, rows: gl.tensor, cols: gl.tensor
) -> gl.tuple:
    return repair.finish(format.repair, work, chunks, rows, cols)
