"""Hopper's warpgroup MMA, for every type that it takes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper


@gluon.constexpr_function
def _note(a: gl.dtype, b: gl.dtype) -> str:
    return "/* $0 */ // wgmma takes " + ".".join("u8" if each == gl.uint8 else "s8" for each in (a, b))


@gluon.jit
def issue(a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor, sums: gl.tensor) -> gl.tensor:
    """Triton would read uint8 as signed, so the compiler step puts in the types that a note names."""
    if a.dtype == gl.uint8 or b.dtype == gl.uint8:
        gl.inline_asm_elementwise(_note(a.dtype, b.dtype), "=r", (), gl.int32, False, 1)
    return hopper.warpgroup_mma(a, b, sums, is_async=True)
