"""The MMA step for operands that the tensor cores read as they are: fp16, bf16, TF32, FP8 and INT8."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from estoc.gemm.blackwell import ring as rings


@gluon.jit
def multiply(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    stage: gl.tensor,
    sums: blackwell.tensor_memory_descriptor,
    adds: gl.tensor,
) -> None:
    a, b = rings.a_tile(mainloop, ring, 0, stage), rings.b_tile(mainloop, ring, 0, stage)
    blackwell.tcgen05_mma(a, b, sums, use_acc=adds)
