"""Packed weights, from shared memory to the 16-bit register operand of a wgmma.

Of every eight elements of a row, each of four neighbouring threads needs one pair. All four read the same
words and pick their own bits, so weights stay in the layout in which they are stored. With few activations
this is the whole cost of a product, and so every instruction counts.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import compat, pairs, tiles
from estoc.formats.elements import Element


class Code(NamedTuple):
    """An element type."""

    bits: Any
    exponent_bits: Any  # none in an integer
    mantissa_bits: Any
    shortfall: Any  # `decode` gives values that are too small by 2 to this power


def argument(element: Element, dtype: torch.dtype) -> Code:
    bias = 127 if dtype == torch.bfloat16 else 15
    shortfall = bias - element.bias if element.bits < 8 else 0
    return Code(element.bits, element.exponent_bits, element.mantissa_bits, shortfall)


@gluon.constexpr_function
def pair_layout() -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, tiles.wgmma_sums(16), 1)


@gluon.constexpr_function
def by_rows(rows: int, cols: int, own: int) -> gl.DistributedLinearLayout:
    """Each thread holds `own` neighbours in a row: all of it, or a quarter. It loads them as vectors."""
    along = [[0, 1 << bit] for bit in range(own.bit_length() - 1)]
    down = [[8, 0]] + [[1 << bit, 0] for bit in range(6, rows.bit_length() - 1)]
    lanes = [[0, own % cols], [0, 2 * own % cols], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(along + down, lanes, [[16, 0], [32, 0]], [], [rows, cols])


@gluon.constexpr_function
def power(exponent: int, dtype: gl.dtype) -> int:
    """2 ** exponent, twice."""
    return 0x10001 * (exponent + dtype.exponent_bias << dtype.fp_mantissa_width)


@gluon.jit
def lane() -> gl.tensor:
    """A thread's place among the four that share its rows."""
    return gl.arange(0, 4, gl.SliceLayout(0, pair_layout()))[None, :].to(gl.uint32)


@gluon.jit
def as_words(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [tile.shape[0], tile.shape[1] // 4]
    return compat.reinterpret(tile, gl.uint32, shape, tiles.swizzled(shape, gl.uint32))


@gluon.jit
def columns_of(words: gl.shared_memory_descriptor, first: gl.constexpr, count: gl.constexpr) -> gl.tuple:
    columns: gl.tuple = ()
    for start in gl.static_range(first - first % 4, first + count, 4):
        vector = words.slice(start, 4, 1).load(by_rows(words.shape[0], 4, 4))
        columns += tiles.column_chunks(vector, 1, pair_layout())
    return columns[first % 4 :]


@gluon.jit
def decode(
    code: Code, low: gl.tensor, high: gl.tensor, first_bit: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    """The four pairs of eight elements in each row, which start in the word `low` and end in `high`."""
    if code.bits == 4:
        return _from_nibbles(pairs.permute(low, 0, lane() * 0x1111 + 0x8880), dtype)
    elif code.bits == 6:
        both = low.to(gl.uint64) | (high.to(gl.uint64) << 32)
        fields = (both >> (lane() * 12 + first_bit).to(gl.uint64)).to(gl.uint32)
        apart = (fields & 0x3F) | ((fields << 10) & 0x3F0000)
        return ((apart << 10) & 0x80008000) | (
            (apart & 0x1F001F) << (dtype.fp_mantissa_width - code.mantissa_bits)
        )
    else:
        order: gl.constexpr = 0x1010 if code.exponent_bits == 4 else 0x1100
        twice = pairs.permute(low, high, lane() * 0x2222 + order)
        return _from_bytes(code, twice, dtype)


@gluon.jit
def _from_nibbles(byte: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """`byte` is sign-extended. A product lays copies of it side by side, and a mask picks their fields.

    Exponent and mantissa go to the bottom of the float's exponent, where a subnormal keeps its meaning.
    The added constants stop a negative byte's borrow.
    """
    if dtype == gl.bfloat16:  # here each product is zero wherever the other has a field
        return ((byte * 0x40040 + 0x4000) | (byte * 0x1000 + 0x100000)) & 0x81C081C0
    else:
        return ((byte * 0x200200 + 0x20000) & 0x0E000E00) | ((byte << 12) & 0x80008000)


@gluon.jit
def _from_bytes(code: Code, twice: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    if code.exponent_bits == 0:
        # In a float whose last place is 1, the low seven bits less the sign's 128.
        one: gl.constexpr = power(dtype.fp_mantissa_width, dtype)
        minus_one: gl.constexpr = power(0, dtype) | 0x80008000
        return pairs.fma((twice & 0x800080) | one, minus_one, (twice & 0x7F007F) | one, dtype)
    else:
        values = pairs.from_e4m3(twice, 0) if code.exponent_bits == 4 else twice & 0xFF00FF00
        return pairs.to_bfloat16(values) if dtype == gl.bfloat16 else values


@gluon.jit
def full_size(code: Code, values: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    if code.shortfall > 0:
        values = pairs.times(values, power(code.shortfall, dtype), 0, dtype)
    return values


@gluon.constexpr_function
def headroom(dtype: gl.dtype) -> int:
    """An e4m3 scale can make up this much of a shortfall, and stay finite."""
    return 118 if dtype == gl.bfloat16 else 7


@gluon.jit
def e4m3_scales(word: gl.tensor, half: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Two of a word's scales, times 2 ** headroom."""
    values = pairs.from_e4m3(word, half)
    if dtype == gl.bfloat16:
        values = pairs.to_bfloat16(values)
    return pairs.times(values, power(headroom(dtype), dtype), 0, dtype)


@gluon.jit
def e8m0_scales(word: gl.tensor, half: gl.constexpr) -> gl.tensor:
    """Two of a word's scales, as bfloat16. Code 0 is a subnormal, and 255 must be NaN and not infinity."""
    values = pairs.larger(pairs.permute(word, 0, 0x4140 + half * 0x202) << 7, 0x400040)
    return pairs.fma(values, 0, values, gl.bfloat16)


@gluon.jit
def operand(values: gl.tensor, dtype: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Pairs as elements. This only renames registers."""
    low, high = pairs.halves(values, dtype)
    elements = gl.reshape(gl.join(low, high), [values.shape[0], 2 * values.shape[1]])
    return gl.convert_layout(elements, layout, assert_trivial=True)
