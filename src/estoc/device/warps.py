"""Instructions for attention's inner loops. None of them makes a role's warps meet."""

import triton
import triton.language as tl

from estoc.device.ptx import _emit


@triton.jit
def arrive(barrier: tl.tensor) -> None:
    """Each warp arrives once at the barrier with this `compat.shared_address`."""
    text: tl.constexpr = (
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [$1]; } // $0"
    )
    _emit(text, "=r,r", (barrier,))


@triton.constexpr_function
def _compare(count: int) -> str:
    tests = "".join(f"setp.gtu.or.f32 past, ${count + each}, ${2 * count}, past; " for each in range(count))
    return "{ .reg .pred past; setp.ne.u32 past, 0, 0; " + tests


@triton.constexpr_function
def _constraints(count: int) -> str:
    return ",".join(["=r"] * count + ["r"] * 2 * count)


@triton.jit
def any_past(values: tl.tensor, limit: tl.constexpr, each: tl.constexpr) -> tl.tensor:
    """Whether this warp holds a float32 that is over `limit`, or NaN. A thread holds `each` of them.

    Warps may disagree, so nothing that depends on the answer may make them meet. Inline PTX on a tile can
    only give a tile, so one statement opens a scope with a predicate, and a second reads it.
    """
    tl.inline_asm_elementwise(_compare(each), _constraints(each), (values, limit), tl.int32, False, each)
    text: tl.constexpr = "vote.sync.any.pred past, past, 0xffffffff; selp.b32 $0, 1, 0, past; }"
    return tl.inline_asm_elementwise(text, "=r", (), tl.int32, False, 1) != 0


@triton.jit
def pack(low: tl.tensor, high: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round two float32 into one word, here: LLVM would wait until branches join, at twice the registers."""
    text: tl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    )
    return tl.inline_asm_elementwise(text, "=r,f,f", (low, high), tl.int32, False, 1)


@triton.jit
def where_set(word: tl.tensor, bit: tl.tensor, value: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """`value` where `word & bit`, in float32. LLVM would narrow the test to 16 bits, which takes longer."""
    text: tl.constexpr = (
        "{ .reg .pred p; .reg .b32 t; and.b32 t, $1, $2; setp.ne.u32 p, t, 0; selp.f32 $0, $3, $4, p; }"
    )
    return tl.inline_asm_elementwise(text, "=f,r,r,f,f", (word, bit, value, other), tl.float32, True, 1)


@triton.jit
def peek(pointers: tl.tensor) -> tl.tensor:
    """Read 32 bits that an earlier kernel may still be writing. They are good only for a prefetch."""
    text: tl.constexpr = "ld.relaxed.gpu.global.b32 $0, [$1];"  # leaves nothing stale in the L1
    return tl.inline_asm_elementwise(text, "=r,l", (pointers.to(tl.int64),), tl.int32, False, 1)
