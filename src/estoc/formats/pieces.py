"""How the kernels that quantise and dequantise walk a matrix.

A thread holds pieces: a few neighbouring elements of a row. A line is a run of pieces, and the lines of all
rows are numbered end to end, so that no width wastes more than part of a line. A tile is lines x pieces x
elements. Codes move as quads: four of them in one word.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.arch import Target
from estoc.device.divide import Divisor, divide_with_rest, divisor
from estoc.errors import UnsupportedError
from estoc.runtime.launch import Int, Pointer

_MOST_LINES = 2**31 - 2**16


@dataclass(frozen=True)
class Work:
    """What a block takes on at once."""

    piece: int
    pieces_per_thread: int
    warps: int

    @property
    def elements(self) -> int:
        return self.piece * self.pieces_per_thread * 32 * self.warps


class Walk(NamedTuple):
    per_row: Divisor
    count: Any  # of lines
    k: Any
    lines: Any  # in a tile
    pieces: Any  # in a line
    piece: Any
    warps: Any
    whole: Any  # every piece is whole and aligned, so it moves as vectors
    dependent: Any


class Rows(NamedTuple):
    """A matrix that is contiguous along its rows."""

    base: Any
    stride: Any


class Place(NamedTuple):
    """Of each piece in a tile."""

    row: Any
    col: Any
    inside: Any


def walk(
    rows: int, k: int, width: int, work: Work, whole: bool, target: Target, *, long: bool = False
) -> Walk:
    """Lines of `width` elements. If they are `long`, a line is only the start of its row."""
    per_row = 1 if long else -(-k // width)
    if max(rows * per_row, k) > _MOST_LINES:
        rule = (
            f"a row has at most {_MOST_LINES} elements and a tensor as many runs of {width}, not {rows}x{k}"
        )
        raise UnsupportedError(rule, "the same tensor in parts")
    sizes = Int(rows * per_row), Int(k, work.piece if whole else 1)
    tile = work.elements // width, width // work.piece, work.piece
    return Walk(divisor(per_row), *sizes, *tile, work.warps, whole, target.has("pdl"))


def tiles(walk: Walk) -> int:
    return -(-walk.count.value // walk.lines)


def rows(slot: int, dtype: torch.dtype, stride: int, multiple: int) -> Rows:
    return Rows(Pointer(slot, dtype, multiple > 1), Int(stride, multiple, 64))


@gluon.constexpr_function
def layout(pieces: int, warps: int, per_piece: int) -> gl.BlockedLayout:
    lanes = min(32, pieces)
    along = min(warps, pieces // lanes)
    return gl.BlockedLayout([1, 1, per_piece], [32 // lanes, lanes, 1], [warps // along, along, 1], [2, 1, 0])


@gluon.jit
def indices(walk: Walk) -> gl.tuple:
    """A column of line numbers, and a row of the columns at which pieces start."""
    flat: gl.constexpr = gl.SliceLayout(2, layout(walk.pieces, walk.warps, walk.piece))
    lines = gl.arange(0, walk.lines, gl.SliceLayout(1, flat))[:, None]
    return lines, walk.piece * gl.arange(0, walk.pieces, gl.SliceLayout(0, flat))[None, :]


@gluon.jit
def place(walk: Walk, tile: gl.tensor) -> Place:
    lines, cols = indices(walk)
    line = tile * walk.lines + lines
    row, part = divide_with_rest(line, walk.per_row)
    return Place(row, part * (walk.pieces * walk.piece) + cols, line < walk.count)


@gluon.jit
def spread(walk: Walk, each_piece: gl.tensor, per_piece: gl.constexpr) -> gl.tensor:
    """Ready to broadcast over a tile that has `per_piece` things in each piece. No data moves."""
    flat: gl.constexpr = gl.SliceLayout(2, layout(walk.pieces, walk.warps, per_piece))
    return gl.convert_layout(each_piece, flat, assert_trivial=True)[:, :, None]


@gluon.jit
def locate(
    walk: Walk, matrix: Rows, at: Place, per_piece: gl.constexpr, bits: gl.constexpr, skip: gl.constexpr = 0
) -> gl.tuple:
    """Pointers to `per_piece` evenly spaced units of each piece, moved on by `skip`, and their mask."""
    unit: gl.constexpr = matrix.base.dtype.element_ty.primitive_bitwidth
    length: gl.constexpr = walk.piece * bits // unit
    across: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(1, layout(walk.pieces, walk.warps, per_piece)))
    within = (gl.arange(0, per_piece, across) * (length // per_piece) + skip)[None, None, :]
    start = at.row.to(gl.int64) * matrix.stride + (at.col.to(gl.uint32) // walk.piece).to(gl.int64) * length
    inside = spread(walk, at.inside & (at.col < walk.k), per_piece)
    if not walk.whole:  # the unit's first bit must belong to an element
        inside &= within * unit // bits < spread(walk, walk.k - at.col, per_piece)
    return matrix.base + spread(walk, start, per_piece) + within, inside
