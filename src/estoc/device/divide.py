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
    magic = -(-(1 << shift) // value)  # it has 32 bits, and travels as an int32
    return Divisor(Int(value), Int(magic - (1 << 32)), Int(shift))


@triton.jit
def divide(dividend: tl.tensor, by: Divisor) -> tl.tensor:
    """For a non-negative int32."""
    product = dividend.to(tl.uint32).to(tl.uint64) * by.magic.to(tl.uint32).to(tl.uint64)
    return (product >> by.shift.to(tl.uint64)).to(tl.int32)


@triton.jit
def divide_with_rest(dividend: tl.tensor, by: Divisor) -> tl.tuple:
    quotient = divide(dividend, by)
    return quotient, dividend - quotient * by.value
