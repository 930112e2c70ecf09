"""Rounding to bfloat16 in pairs. Triton converts one number at a time, on a unit that is 8 times slower."""

import triton
import triton.language as tl


@triton.jit
def round_off(values: tl.tensor) -> tl.tuple:
    """The nearest bfloat16 to each float32, and what is left over."""
    text: tl.constexpr = (
        "{ .reg .b32 pair, low, high; cvt.rn.bf16x2.f32 pair, $4, $3; shl.b32 low, pair, 16; "
        "and.b32 high, pair, 0xffff0000; sub.rn.f32 low, $3, low; sub.rn.f32 high, $4, high; "
        "mov.b32 $0, pair; mov.b32 $1, low; mov.b32 $2, high; }"
    )
    return tl.inline_asm_elementwise(text, "=r,=f,=f,f,f", (values,), (tl.bfloat16, tl.float32), True, 2)
