"""Calls that were renamed or added between Triton 3.6 and 3.9."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
# Joins the warps of one role, or of the whole block in a kernel without roles.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
)


@gluon.constexpr_function
def size_in_bytes(shape: list[int], dtype: gl.dtype) -> int:
    """Triton 3.8 reinterprets a buffer only as one of the same size."""
    return math.prod(shape) * dtype.primitive_bitwidth // 8


if hasattr(gl, "inline_asm"):

    @gluon.jit
    def shared_address(buffer: gl.shared_memory_descriptor) -> gl.tensor:
        """Triton clears the block's rank from the address, and a copy would then land in the first block."""
        text: gl.constexpr = (
            "{ .reg .b32 rank; mov.u32 rank, %cluster_ctarank; mapa.shared::cluster.u32 $0, $1, rank; }"
        )
        return gl.inline_asm(text, "=r,r", (buffer,), gl.int32)

else:

    @gluon.jit
    def shared_address(buffer: gl.shared_memory_descriptor) -> gl.tensor:
        """Inline PTX cannot take a buffer yet. The compiler step turns this invalidation into a move."""
        words: gl.constexpr = size_in_bytes(buffer.shape, buffer.dtype) // 8
        mbarrier.invalidate(reinterpret(buffer, gl.int64, [words, 1], mbarrier.MBarrierLayout()).index(0))
        return gl.inline_asm_elementwise("mov.u32 $0, invalidated;", "=r", (), gl.int32, False, 1)
