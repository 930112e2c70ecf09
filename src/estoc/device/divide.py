"""Division by a number that the host knows, as one multiplication and a shift."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.runtime.launch import Int


class Divisor(NamedTuple):
    value: Any
    magic: Any
    shift: Any


def divisor(value: int) -> Divisor:
    # Rounding the reciprocal up at this precision is exact for every dividend below 2**31.
    shift = 31 + (value - 1).bit_length()
    return Divisor(Int(value), Int(-(-(1 << shift) // value), bits=64), Int(shift))


@triton.jit
def divide(dividend: tl.tensor, by: Divisor) -> tl.tensor:
    """For a non-negative int32."""
    return ((dividend.to(tl.int64) * by.magic) >> by.shift).to(tl.int32)


@triton.jit
def divide_with_rest(dividend: tl.tensor, by: Divisor) -> tl.tuple:
    quotient = divide(dividend, by)
    return quotient, dividend - quotient * by.value
