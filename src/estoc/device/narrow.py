"""The hardware's conversions from float32 to floats of 8 bits and fewer."""

import triton
import triton.language as tl


@triton.constexpr_function
def _two_pairs(exponent_bits: int, mantissa_bits: int) -> str:
    convert = f"cvt.rn.satfinite.e{exponent_bits}m{mantissa_bits}x2.f32"
    width, parts = (8, "low, high, low, high") if mantissa_bits == 1 else (16, "low, high")
    pairs = f"{convert} low, $2, $1; {convert} high, $4, $3"
    return f"{{ .reg .b{width} low, high; {pairs}; mov.b32 $0, {{{parts}}}; }}"


@triton.jit
def round_four(values: tl.tuple, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr) -> tl.tensor:
    """The nearest finite codes, first value lowest. FP6 takes a byte each, and FP4 comes twice over.

    Triton's own conversion lacks FP6 and FP4, and on sm_89 it rounds twice.
    """
    text: tl.constexpr = _two_pairs(exponent_bits, mantissa_bits)
    return tl.inline_asm_elementwise(text, "=r,r,r,r,r", values, tl.uint32, True, 1)
