"""Codes and scales in registers, for every kernel that reads them. Triton and Gluon can both call these."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.arch import Target
from estoc.formats.elements import Element


class Coding(NamedTuple):
    """An `Element` as a kernel sees it."""

    bits: Any
    exponent_bits: Any  # none in an integer
    mantissa_bits: Any
    largest: Any
    has_fp8: Any  # whether the target converts to and from FP8 itself


def coding(element: Element, target: Target) -> Coding:
    return Coding(
        element.bits, element.exponent_bits, element.mantissa_bits, float(element.largest), target.has("fp8")
    )


@triton.jit
def unpack(words: tl.tensor, bits: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    """The first `count` fields of each word, along a row. `decode` ignores the bits above each."""
    if count == 1:
        return words
    else:
        pairs = tl.join(words, words >> bits * (count // 2))
        return unpack(tl.reshape(pairs, (words.shape[0], 2 * words.shape[1])), bits, count // 2)


@triton.jit
def as_operand(codes: tl.tensor, coding: Coding) -> tl.tensor:
    """Bytes as the signed type of Triton's that they hold."""
    dtype: tl.constexpr = (
        tl.int8 if coding.exponent_bits == 0 else tl.float8e4nv if coding.exponent_bits == 4 else tl.float8e5
    )
    return codes.to(tl.uint8).to(dtype, bitcast=True)


@triton.jit
def decode(codes: tl.tensor, coding: Coding) -> tl.tensor:
    """To float32. Every value fits float16 and bfloat16 too."""
    if coding.mantissa_bits == 8:
        values = codes.to(tl.uint8)
    elif coding.exponent_bits == 0:
        values = as_operand(codes, coding)
    elif coding.exponent_bits == 4 and coding.has_fp8:
        values = as_operand(codes, coding).to(tl.float16)
    else:
        values = _through_half(codes, coding.exponent_bits, coding.mantissa_bits)
    return values.to(tl.float32)


@triton.jit
def _through_half(codes: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr) -> tl.tensor:
    """Float16's bits keep a subnormal's meaning, so only the exponent's bias is left to put right."""
    width: tl.constexpr = exponent_bits + mantissa_bits
    wide = codes.to(tl.uint16)
    magnitude = wide & ((1 << width) - 1)
    half = (wide >> width << 15) | (magnitude << (10 - mantissa_bits))
    if exponent_bits == 4:  # e4m3's one NaN would read as 480
        half = tl.where(magnitude == 0x7F, half | 0x7E00, half)
    return half.to(tl.float16, bitcast=True).to(tl.float32) * (1 << (16 - (1 << (exponent_bits - 1))))


@triton.jit
def decode_scales(stored: tl.tensor, is_e4m3: tl.constexpr) -> tl.tensor:
    """To float32, from that or from bytes."""
    if stored.dtype == tl.float32:
        return stored
    elif is_e4m3:
        return _through_half(stored, 4, 3)
    else:
        # e8m0 is float32's exponent, except that 0 is 2^-127 and 255 is NaN: both set the mantissa's top bit.
        bits = stored.to(tl.int32) << 23
        return tl.where((stored == 0) | (stored == 255), bits | 0x400000, bits).to(tl.float32, bitcast=True)
