"""Block scales in the order in which the tensor cores fetch them, and the launch that puts them in it.

An atom is 4 scales of each of 128 rows, with scale s of row r at byte 16 * (r % 32) + 4 * (r // 32) + s. The
atoms of 128 rows follow each other along K. TMA moves them as 8-byte words, so that a K step's are one line.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.arch import Machine, Target
from estoc.device import passes
from estoc.gemm import align, strided
from estoc.gemm import tiling as tilings
from estoc.gemm.partition import cdiv
from estoc.gemm.problem import Encoding, Matrix, Problem
from estoc.gemm.reading import Reading, free_slot
from estoc.runtime.launch import Launch

ROWS = gl.constexpr(128)
SCALES = gl.constexpr(4)
WORDS = gl.constexpr(64)
_AT_ONCE = gl.constexpr(8)  # atoms, which take a whole sector from each row


class Side(NamedTuple):
    scales: strided.Strided
    atoms: strided.Strided
    tiling: tilings.Tiling  # of the scales
    is_e4m3: Any


@dataclass(frozen=True)
class Arrange:
    problem: Problem
    pairs: tuple[tuple[Matrix, Matrix], ...]

    def microseconds(self, machine: Machine) -> float:
        size = sum(self.problem.bytes_of(copy) for _, copy in self.pairs)
        return 1 + 2 * size / (machine.target.chip.gbytes_per_s * 800)

    def launch(self, target: Target) -> Launch:
        sides = tuple(self._side(*pair) for pair in self.pairs)
        return Launch(
            arrange_scales, sides, target, sum(side.tiling.blocks.value for side in sides), dependent=True
        )

    def _side(self, scales: Matrix, copy: Matrix) -> Side:
        tile = (ROWS.value, _AT_ONCE.value * SCALES.value)
        tiling = tilings.argument(self.problem.copies(copy), scales.shape, tile)
        is_e4m3 = encoding(self.problem.a).format.has_global_scale
        return Side(strided.argument(scales), strided.argument(copy), tiling, is_e4m3)

    def __str__(self) -> str:
        return "a copy of the scales in the tensor cores' order"


def encoding(operand: Matrix) -> Encoding:
    assert operand.encoding
    return operand.encoding


def reading(problem: Problem) -> Reading:
    """Put atoms in place of both operands' scales. Zeros pad them, which is finite in either type."""
    operands, pairs = [], []
    for side, operand in enumerate((problem.a, problem.b)):
        scales = encoding(operand).scales
        shape = (cdiv(scales.shape[0], ROWS.value), cdiv(scales.shape[1], SCALES.value) * WORDS.value)
        like = Matrix(0, torch.int64, shape, (0, 1), scales.batch_strides)
        copy = align.aligned(problem, like, free_slot(problem) + side)
        pairs.append((scales, copy))
        operands.append(replace(operand, encoding=replace(encoding(operand), scales=copy)))
    return Reading(replace(problem, a=operands[0], b=operands[1]), (Arrange(problem, tuple(pairs)),))


@gluon.constexpr_function
def layout(shape: list[int], spread: list[list[int]]) -> gl.SharedLinearLayout:
    """Of rows x scales that lie in shared memory as atoms, and are spread so over a cluster."""
    rows, count = shape[0] >> sum(any(bit) for bit in spread), shape[1]
    atom = [[0, 1], [0, 2], [32, 0], [64, 0], [1, 0], [2, 0], [4, 0], [8, 0], [16, 0]]
    along = [[0, 1 << bit] for bit in range(2, count.bit_length() - 1)]
    down = [[1 << bit, 0] for bit in range(7, rows.bit_length() - 1)]
    return gl.SharedLinearLayout(atom + along + down, [[bit[0] * rows, 0] for bit in spread], 128)


@triton.jit
def arrange_scales(a: Side, b: Side) -> None:
    passes.begin(True)
    if tl.program_id(0) < a.tiling.blocks:
        _arrange(a, tl.program_id(0))
    else:
        _arrange(b, tl.program_id(0) - a.tiling.blocks)


@triton.jit
def _arrange(side: Side, block: tl.tensor) -> None:
    batch, top, left = tilings.corner(side.tiling, block)
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, _AT_ONCE * SCALES)[None, :]
    scales = strided.load(side.scales, strided.Block(batch, top, left, rows, cols))
    if side.is_e4m3:  # the tensor cores have no sign for these, so a negative one becomes NaN
        scales = tl.where(scales > 0x80, 0x7F, scales & 0x7F)
    # A word has the 4 scales of a row, and then those of the row 32 further down.
    parts = tl.permute(tl.reshape(scales, (2, 2, 32, _AT_ONCE, SCALES)), (3, 2, 0, 1, 4))
    parts = tl.reshape(parts, (_AT_ONCE * WORDS, 8)).to(tl.int64)
    words = tl.sum(parts << 8 * tl.arange(0, 8)[None, :], 1)[None, :]
    line, across = tl.zeros((1, 1), tl.int32), tl.arange(0, _AT_ONCE * WORDS)[None, :]
    atoms = strided.Block(batch, top // ROWS, left * (WORDS // SCALES), line, across)
    strided.store(side.atoms, atoms, words)
