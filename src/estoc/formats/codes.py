"""Codes and scales in registers, for every kernel that reads them. Triton and Gluon can both call these."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.arch import Target
from estoc.device import narrow
from estoc.formats.elements import E4M3, E5M2, Element


class Coding(NamedTuple):
    """An `Element` as a kernel sees it."""

    bits: Any
    exponent_bits: Any  # none in an integer
    mantissa_bits: Any
    largest: Any
    has_fp8: Any  # whether the target has instructions that convert FP8
    has_fp4: Any  # and FP6 and FP4
    shrink: Any  # the power of two by which `encode_four` wants its values multiplied


def coding(element: Element, target: Target) -> Coding:
    sizes = element.bits, element.exponent_bits, element.mantissa_bits, float(element.largest)
    fp8, fp4 = target.has("fp8"), target.has("block_scale")
    carrier = E5M2 if element.exponent_bits == 3 else E4M3
    shrink = 2.0 ** (element.bias - carrier.bias) if element.bits < 8 and fp8 and not fp4 else 1.0
    return Coding(*sizes, fp8, fp4, shrink)


@triton.jit
def unpack(words: tl.tensor, bits: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    """The first `count` fields of each word, along a row. `decode` ignores the bits above each."""
    if count == 1:
        return words
    else:
        pairs = tl.join(words, words >> bits * (count // 2))
        return unpack(tl.reshape(pairs, words.shape[:-1] + [2 * words.shape[-1]]), bits, count // 2)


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
def encode_four(values: tl.tuple, coding: Coding) -> tl.tensor:
    """`Element.encode` of four float32 values, packed from the lowest bit up. Bits above them are arbitrary.

    None may be NaN, nor round to more than one step past the largest code (for int8, past it at all).
    """
    if coding.exponent_bits == 0 or not coding.has_fp8:
        word = _encode(values[3], coding)
        for index in tl.static_range(2, -1, -1):
            word = (word << coding.bits) + _encode(values[index], coding)
    elif coding.bits == 8 or (coding.has_fp4 and coding.bits == 4):
        word = narrow.round_four(values, coding.exponent_bits, coding.mantissa_bits)
    elif coding.has_fp4:
        word = _close_up(narrow.round_four(values, coding.exponent_bits, coding.mantissa_bits), 6)
    else:
        word = _close_up(_through_fp8(values, coding), coding.bits)
    return word


@triton.jit
def _close_up(word: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Pack four codes that each end at bit 5 of a byte."""
    ones: tl.constexpr = ((1 << bits) - 1) * 0x10001
    pairs = (word >> 6 - bits & ones) | (word >> 14 - 2 * bits & ones << bits)
    return (pairs & 0xFFFF) | (pairs >> 16 << 2 * bits)


@triton.jit
def _through_fp8(values: tl.tuple, coding: Coding) -> tl.tensor:
    """FP6 is the bottom of the range of the FP8 type with its mantissa, and FP4 is every fourth e2m3."""
    exponent_bits: tl.constexpr = coding.exponent_bits + 2
    word = narrow.round_four(values, exponent_bits, 7 - exponent_bits)
    sizes = word
    if coding.bits == 4:
        sizes = narrow.round_four([_two_bits(value, 1.5 * coding.shrink) for value in values], 4, 3)
    sizes -= sizes >> 5 & 0x01010101  # one past the largest code saturates
    return (sizes & 0x1F1F1F1F) | (word >> 2 & 0x20202020)


@triton.jit
def _two_bits(values: tl.tensor, least: tl.constexpr) -> tl.tensor:
    """Sizes rounded to two significant bits, in steps no finer than those of `least`.

    The big number's last place is one step, and it is even whenever the size is a tie.
    """
    size = tl.abs(values)
    big = tl.maximum(size, least)
    return tl.fma(big, 2.0**22, tl.fma(big, -(2.0**22), size))


@triton.jit
def _encode(values: tl.tensor, coding: Coding) -> tl.tensor:
    """Adding a number whose last place is one step of the codes leaves the rounded count in the low bits."""
    if coding.exponent_bits == 0:
        return (values + 1.5 * 2**23).to(tl.uint32, bitcast=True) & 0xFF
    else:
        spare: tl.constexpr = 23 - coding.mantissa_bits
        least_normal: tl.constexpr = 129 - (1 << coding.exponent_bits - 1) << 23
        size = tl.minimum(tl.abs(values), coding.largest)
        power = tl.maximum(size.to(tl.uint32, bitcast=True) & 0x7F800000, least_normal)
        steps = tl.fma(power.to(tl.float32, bitcast=True), 2.0**spare, size).to(tl.uint32, bitcast=True)
        code = steps + (power >> spare) - (least_normal >> spare)  # a full mantissa carries by itself
        sign: tl.constexpr = 1 << coding.bits - 1
        return (code & sign - 1) | (values.to(tl.uint32, bitcast=True) >> 32 - coding.bits & sign)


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


@triton.jit
def ready_to_divide(divisors: tl.tensor, power_of_two: tl.constexpr = 1.0) -> tl.tuple:
    """For `divide`, from one positive divisor for each run of a tile's last axis."""
    lift = tl.where(divisors < 2.0**-40, 2.0**64, 1.0)  # keeps the reciprocal and the remainder in range
    lifted = divisors * lift
    return (-power_of_two * lift)[:, :, None], lifted[:, :, None], tl.div_rn(-1.0, lifted)[:, :, None]


@triton.jit
def divide(tile: tl.tensor, ready: tl.tuple) -> tl.tensor:
    """IEEE quotients, times the power of two. They must not be near overflow, and tiny ones keep only a sign.

    With a correctly rounded reciprocal, one step on the exact remainder rounds correctly. The signs are
    arranged so that a negative zero stays one.
    """
    factor, divisors, inverse = ready
    negated = tile * factor
    guess = negated * inverse
    return tl.fma(tl.fma(guess, divisors, negated), inverse, guess)
