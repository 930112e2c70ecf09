"""Two 16-bit floats in one uint32, the first in its low half: the form in which tensor cores take them."""

import triton
import triton.language as tl


@triton.jit
def _emit(text: tl.constexpr, constraints: tl.constexpr, args: tl.tuple) -> tl.tensor:
    return tl.inline_asm_elementwise(text, constraints, args, tl.uint32, True, 1)


@triton.constexpr_function
def _typed(text: str, dtype: tl.dtype, half: int = 0) -> str:
    return text.replace("TYPE", "bf16x2" if dtype == tl.bfloat16 else "f16x2").replace("HALF", f"h{half}")


@triton.jit
def permute(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each nibble of `selector` picks one of eight bytes. With its top bit set, it spreads that byte's."""
    return _emit("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", (low, high, selector))


@triton.jit
def select(ones: tl.tensor, zeros: tl.tensor, mask: tl.constexpr) -> tl.tensor:
    """Each bit from `ones` or `zeros`, as `mask` has it. The compiler would merge this into more masks."""
    return _emit("lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", (ones, zeros, mask))


@triton.jit
def times(pairs: tl.tensor, factors: tl.tensor, half: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Both numbers times one half of `factors`."""
    text: tl.constexpr = (
        "{ .reg .b16 h0, h1; .reg .b32 both; mov.b32 {h0, h1}, $2; mov.b32 both, {HALF, HALF}; "
        "mul.rn.TYPE $0, $1, both; }"
    )
    return _emit(_typed(text, dtype, half), "=r,r,r", (pairs, factors))


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return _emit(_typed("fma.rn.TYPE $0, $1, $2, $3;", dtype), "=r,r,r,r", (a, b, c))


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of each half, as an unsigned integer."""
    return _emit("max.u16x2 $0, $1, $2;", "=r,r,r", (a, b))


@triton.jit
def from_e4m3(codes: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """The two bytes in one half of `codes`, as float16."""
    text: tl.constexpr = "{ .reg .b16 h0, h1; mov.b32 {h0, h1}, $1; cvt.rn.f16x2.e4m3x2 $0, HALF; }"
    return _emit(_typed(text, tl.float16, half), "=r,r", (codes,))


@triton.jit
def to_bfloat16(pairs: tl.tensor) -> tl.tensor:
    """From float16, cutting off the mantissas' last bits."""
    text: tl.constexpr = (
        "{ .reg .b16 h0, h1; .reg .b32 w0, w1; mov.b32 {h0, h1}, $1; "
        "cvt.f32.f16 w0, h0; cvt.f32.f16 w1, h1; prmt.b32 $0, w0, w1, 0x7632; }"
    )
    return _emit(text, "=r,r", (pairs,))


@triton.jit
def halves(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """This only renames registers."""
    return pairs.to(tl.uint16).to(dtype, bitcast=True), (pairs >> 16).to(tl.uint16).to(dtype, bitcast=True)
