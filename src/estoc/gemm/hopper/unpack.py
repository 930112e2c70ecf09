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
def shared_by_four(rows: int, cols: int) -> gl.DistributedLinearLayout:
    """Each thread holds the whole of its rows, so that it can load them as vectors."""
    along = [[0, 1 << bit] for bit in range(cols.bit_length() - 1)]
    down = [[8, 0]] + [[1 << bit, 0] for bit in range(6, rows.bit_length() - 1)]
    lanes = [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(along + down, lanes, [[16, 0], [32, 0]], [], [rows, cols])


@gluon.constexpr_function
def power(exponent: int, dtype: gl.dtype) -> int:
    """2 ** exponent, twice."""
    return 0x10001 * (exponent + dtype.exponent_bias << dtype.fp_mantissa_width)


@gluon.jit
def words(tile: gl.shared_memory_descriptor, first: gl.constexpr, count: gl.constexpr) -> gl.tuple:
    """Columns of 32 bits, from a tile of bytes."""
    shape: gl.constexpr = [tile.shape[0], tile.shape[1] // 4]
    wide = compat.reinterpret(tile, gl.uint32, shape, tiles.swizzled(shape, gl.uint32))
    columns: gl.tuple = ()
    for start in gl.static_range(first - first % 4, first + count, 4):
        vector = wide.slice(start, 4, 1).load(shared_by_four(tile.shape[0], 4))
        columns += tiles.column_chunks(vector, 1, pair_layout())
    return columns[first % 4 :]


@gluon.jit
def decode(code: Code, columns: gl.tuple, group: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """The four pairs of eight elements in each row. `group` counts eights from the start of `columns`."""
    lane = gl.arange(0, 4, gl.SliceLayout(0, pair_layout()))[None, :].to(gl.uint32)
    word: gl.constexpr = group * code.bits // 4
    if code.bits == 4:
        return _from_nibbles(pairs.permute(columns[word], 0, lane * 0x1111 + 0x8880), dtype)
    elif code.bits == 6:
        both = columns[word].to(gl.uint64) | (columns[word + 1].to(gl.uint64) << 32)
        fields = (both >> (lane * 12 + group % 2 * 16).to(gl.uint64)).to(gl.uint32)
        apart = (fields & 0x3F) | ((fields << 10) & 0x3F0000)
        return ((apart << 10) & 0x80008000) | (
            (apart & 0x1F001F) << (dtype.fp_mantissa_width - code.mantissa_bits)
        )
    else:
        order: gl.constexpr = 0x1010 if code.exponent_bits == 4 else 0x1100
        twice = pairs.permute(columns[word], columns[word + 1], lane * 0x2222 + order)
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
def e4m3_scales(
    word: gl.tensor, half: gl.constexpr, exponent: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    """Two of a word's scales, times 2 ** exponent."""
    values = pairs.from_e4m3(word, half)
    if dtype == gl.bfloat16:
        values = pairs.to_bfloat16(values)
    return pairs.times(values, power(exponent, dtype), 0, dtype)


@gluon.jit
def e8m0_scales(word: gl.tensor, half: gl.constexpr) -> gl.tensor:
    """Two of a word's scales, as bfloat16. Code 0 is a subnormal, and 255 must be NaN and not infinity."""
    values = pairs.larger(pairs.permute(word, 0, 0x4140 + half * 0x202) << 7, 0x400040)
    return pairs.fma(values, 0, values, gl.bfloat16)


@gluon.jit
def operand(values: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Pairs as elements. This only renames registers."""
    low, high = pairs.halves(values, dtype)
    return gl.reshape(gl.join(low, high), [values.shape[0], 2 * values.shape[1]])
