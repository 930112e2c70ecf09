"""`sparsify` and `Sparse.to_dense` as kernels, of the dense bits, the kept ones, the metadata and flags.

A block takes one word of metadata in each of its rows.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from estoc.arch import Target
from estoc.device.divide import Divisor, divide_with_rest, divisor
from estoc.runtime.launch import Int, Launch, Pointer

_ROWS = tl.constexpr(64)


class Sides(NamedTuple):
    dense: Any
    kept: Any
    metadata: Any
    words: Divisor  # in a row
    down: Divisor  # blocks in a matrix's height
    rows: Any
    k: Any
    matrix_stride: Any
    row_stride: Any
    col_stride: Any
    width: Any  # of what a word describes


def launch(dense: Tensor, words: int, aligned: bool, floats: bool | None, target: Target) -> Launch:
    """It compresses, or if `floats` is None expands. `aligned` is said of the kept bits."""
    (count, rows, k), (*steps, across), dtype = dense.shape, dense.stride(), dense.dtype
    vector = 16 // dtype.itemsize
    run = 1 if across != 1 or dense.data_ptr() % 16 or any(n % vector for n in (k, *steps)) else vector
    pointers, down = (
        (Pointer(0, dtype, run > 1), Pointer(1, dtype, aligned), Pointer(2, torch.int64, False)),
        -(-rows // _ROWS.value),
    )
    strides = (*(Int(step, run, 64) for step in steps), 1 if run > 1 else Int(across, bits=64))
    width = 32 if dtype.itemsize == 4 else 64
    sides = Sides._make([*pointers, divisor(words), divisor(down), Int(rows), Int(k, run), *strides, width])
    if floats is None:
        return Launch(expand_words, (sides,), target, count * words * down)
    return Launch(
        compress_words, (sides, Pointer(3, torch.int8, False), floats), target, count * words * down
    )


@triton.jit
def _locate(sides: Sides) -> tl.tuple:
    """This block's elements, its words' indices, and which of its rows and dense elements exist."""
    rest, word = divide_with_rest(tl.program_id(0), sides.words)
    matrix, top = divide_with_rest(rest, sides.down)
    matrix, word = matrix.to(tl.int64), word.to(tl.int64)
    rows = (top * _ROWS + tl.arange(0, _ROWS)[:, None]).to(tl.int64)
    cols = word * sides.width + tl.arange(0, sides.width)[None, :]
    dense = sides.dense + matrix * sides.matrix_stride + rows * sides.row_stride + cols * sides.col_stride
    kept = sides.kept + ((matrix * sides.rows + rows) * sides.words.value + word) * (sides.width // 2)
    index = (matrix * sides.words.value + word) * (sides.rows + sides.rows % 2) + rows
    inside = rows < sides.rows
    return dense, kept + tl.arange(0, sides.width // 2)[None, :], index, inside, inside & (cols < sides.k)


@triton.jit
def compress_words(sides: Sides, crowded: tl.tensor, floats: tl.constexpr) -> None:
    """Each group keeps its largest magnitudes, and the first of equals. Dropping a non-zero flags a word."""
    dense, kept, index, inside, present = _locate(sides)
    bits = tl.load(dense, present, 0)
    bits = tl.where(_magnitude(bits, floats) == 0, tl.zeros_like(bits), bits)
    if sides.width == 32:
        left, right = tl.split(tl.reshape(bits, (_ROWS, 16, 2)))
        later = _magnitude(right, floats) > _magnitude(left, floats)
        values, codes, lost = (
            tl.where(later, right, left),
            tl.where(later, 0xE, 0x4),
            (left != 0) & (right != 0),
        )
    else:
        even, odd = tl.split(tl.reshape(bits, (_ROWS, 16, 2, 2)))
        (a, c), (b, d) = tl.split(even), tl.split(odd)
        stays: tl.tuple = ()
        group, lost = (a, b, c, d), a != a
        for place in tl.static_range(4):
            beaten = tl.zeros(a.shape, tl.int32)
            for other in tl.static_range(4):
                beaten += _magnitude(group[other], floats) + (other < place) > _magnitude(
                    group[place], floats
                )
            stays += (beaten < 2,)
            lost |= (beaten >= 2) & (group[place] != 0)
        first = tl.where(stays[0], a, tl.where(stays[1], b, c))
        second = tl.where(stays[3], d, tl.where(stays[2], c, b))
        codes = tl.where(stays[0], 0, tl.where(stays[1], 1, 2)) + tl.where(
            stays[3], 12, tl.where(stays[2], 8, 4)
        )
        values = tl.reshape(tl.join(first, second), (_ROWS, 32))
    tl.store(kept, values, inside)
    tl.store(
        sides.metadata + index,
        tl.sum(codes.to(tl.int64) << 4 * tl.arange(0, 16)[None, :], 1)[:, None],
        inside,
    )
    tl.store(crowded + index, tl.max(lost.to(tl.int32), 1)[:, None].to(tl.int8), inside)


@triton.jit
def _magnitude(bits: tl.tensor, floats: tl.constexpr) -> tl.tensor:
    """Floats' magnitudes are ordered as their bits are, with NaN on top."""
    if floats:
        return bits.to(tl.int32) & (1 << bits.dtype.primitive_bitwidth - 1) - 1
    else:
        return tl.abs(bits.to(tl.int32))


@triton.jit
def expand_words(sides: Sides) -> None:
    dense, kept, index, inside, present = _locate(sides)
    tl.store(dense, expand(tl.load(kept, inside, 0), tl.load(sides.metadata + index, inside, 0)), present)


@triton.jit
def expand(kept: tl.tensor, words: tl.tensor) -> tl.tensor:
    """Put the zeros back among what a column of words describes."""
    nibbles = (words >> 4 * tl.arange(0, 16)[None, :]).to(tl.int32) & 15
    zero = tl.zeros(nibbles.shape, kept.dtype)
    if kept.dtype.primitive_bitwidth == 32:
        dense = tl.join(tl.where(nibbles < 8, kept, zero), tl.where(nibbles < 8, zero, kept))
    else:
        first, second = tl.split(tl.reshape(kept, (kept.shape[0], 16, 2)))
        places: tl.tuple = ()
        for place in tl.static_range(4):
            places += (tl.where(nibbles & 3 == place, first, tl.where(nibbles >> 2 == place, second, zero)),)
        dense = tl.join(tl.join(places[0], places[2]), tl.join(places[1], places[3]))
    return tl.reshape(dense, (kept.shape[0], 2 * kept.shape[1]))
