"""Integers that differ from lane to lane of a warp, which Triton takes for scalars.

A whole warp must run these together. They need no layout and no shared memory, and no other warp.
"""

import triton
import triton.language as tl

COUNT = tl.constexpr(32)


@triton.jit
def index() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", (), tl.int32, True, 1)


@triton.jit
def from_below(value: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    """The value of the lane so far below, or zero if there is none."""
    text: tl.constexpr = (
        "{ .reg .pred there; .reg .b32 found; shfl.sync.up.b32 found|there, $1, $2, 0, 0xffffffff; "
        "selp.b32 $0, found, 0, there; }"
    )
    return tl.inline_asm_elementwise(text, "=r,r,r", (value, distance), tl.int32, False, 1)


@triton.jit
def greatest(value: tl.tensor) -> tl.tensor:
    """The same in every lane."""
    text: tl.constexpr = "redux.sync.max.s32 $0, $1, 0xffffffff;"
    return tl.inline_asm_elementwise(text, "=r,r", (value,), tl.int32, False, 1)
