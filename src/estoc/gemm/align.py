"""Copy operands whose lines do not start on 16 bytes into ones that do. One launch copies both."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.arch import Machine, Target
from estoc.device import ptx, tiles
from estoc.gemm import strided
from estoc.gemm import tiling as tilings
from estoc.gemm.partition import cdiv
from estoc.gemm.problem import Matrix, Problem
from estoc.gemm.reading import Reading, free_slot
from estoc.runtime.launch import Int, Launch

_LINES = gl.constexpr(16)
_WORDS = gl.constexpr(64)  # of 8 bytes, from each line


class Copy(NamedTuple):
    source: strided.Strided  # with lines as rows
    target: strided.Strided
    tiling: tilings.Tiling
    span: Any  # elements from the source's first to its last
    per_word: Any


@dataclass(frozen=True)
class Align:
    problem: Problem
    pairs: tuple[tuple[Matrix, Matrix], ...]

    def microseconds(self, machine: Machine) -> float:
        """The copy runs at the memory's speed, writes included, unless short lines leave its blocks idle."""
        size = sum(self.problem.bytes_of(source) for source, _ in self.pairs)
        blocks = sum(_blocks(self.problem, _as_lines(source)) for source, _ in self.pairs)
        return 0.7 + max(2 * size / (machine.target.chip.gbytes_per_s * 900), 0.2 * blocks / machine.sms)

    def launch(self, target: Target) -> Launch:
        copies = [_copy(self.problem, _as_lines(source), _as_lines(copy)) for source, copy in self.pairs]
        blocks = sum(copy.tiling.blocks.value for copy in copies)
        dependent = target.has("pdl")
        # A lone copy is passed twice, so that one kernel serves both cases.
        return Launch(align_operands, (copies[0], copies[-1], dependent), target, blocks, dependent=dependent)

    def __str__(self) -> str:
        return "an aligned copy of " + " and ".join("ab"[source.slot] for source, _ in self.pairs)


def reading(problem: Problem, readable: Callable[[Matrix], bool]) -> Reading:
    """Copy each operand that is not `readable` as it lies."""
    operands, pairs = [problem.a, problem.b], []
    for side, source in enumerate((problem.a, problem.b)):
        if not readable(source):
            operands[side] = aligned(problem, source, free_slot(problem) + side)
            pairs.append((source, operands[side]))
    passes = (Align(problem, tuple(pairs)),) if pairs else ()
    return Reading(replace(problem, a=operands[0], b=operands[1]), passes)


def aligned(problem: Problem, matrix: Matrix, slot: int) -> Matrix:
    """The copy of `matrix`: the same order, with its lines padded by zeros to whole vectors."""
    lines = _as_lines(matrix)
    count, length = lines.shape[0], cdiv(lines.shape[1], matrix.vector) * matrix.vector
    # Lines that start on 128 bytes cost TMA one request less each.
    pitch = cdiv(length, 8 * matrix.vector) * 8 * matrix.vector if length > 8 * matrix.vector else length
    outer, inner = problem.copies(matrix)
    batch_strides = (inner * count * pitch if outer > 1 else 0, count * pitch if inner > 1 else 0)
    copy = Matrix(
        slot, matrix.dtype, (count, length), (pitch, 1), batch_strides, True, matrix.encoding, matrix.metadata
    )
    return copy if matrix.fast_axis else copy.transposed()


def _as_lines(matrix: Matrix) -> Matrix:
    return matrix if matrix.fast_axis else matrix.transposed()


def _tile(lines: Matrix) -> tuple[int, int]:
    return _LINES.value, 8 * _WORDS.value // lines.dtype.itemsize


def _blocks(problem: Problem, lines: Matrix) -> int:
    return math.prod((*problem.copies(lines), *tilings.counts(lines.shape, _tile(lines))))


def _copy(problem: Problem, source: Matrix, target: Matrix) -> Copy:
    if source.dtype.itemsize == 1:  # Triton cannot fill FP8 with zeros, and lacks the type before sm_89
        source, target = (replace(each, dtype=torch.uint8) for each in (source, target))
    per_word = 8 // target.dtype.itemsize
    tiling = tilings.argument(problem.copies(source), target.shape, _tile(target))
    loose = strided.argument(source, vectors=False)._replace(
        row_stride=Int(source.strides[0], bits=64), col_stride=Int(source.strides[1], bits=64)
    )
    span = Int(problem.span(source), bits=64)
    return Copy(loose, strided.argument(replace(target, base_aligned=False)), tiling, span, per_word)


@gluon.jit
def align_operands(first: Copy, second: Copy, dependent: gl.constexpr) -> None:
    if dependent:
        ptx.let_next_kernel_start()
    if gl.program_id(0) < first.tiling.blocks:
        _copy_block(first, gl.program_id(0), dependent)
    else:
        _copy_block(second, gl.program_id(0) - first.tiling.blocks, dependent)


@gluon.jit
def _copy_block(copy: Copy, block: gl.tensor, dependent: gl.constexpr) -> None:
    per_word: gl.constexpr = copy.per_word
    batch, top, left = tilings.corner(copy.tiling, block)
    rows, cols = tiles.indices(_LINES, _WORDS, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
    words = strided.Block(batch, top, left, rows, cols * per_word)

    if dependent:
        source, present = strided.locate(copy.source, words)
        ptx.prefetch(source, present & (copy.source.row_stride != 0))  # all would queue for a broadcast line
        ptx.wait_for_previous_kernel()

    # Aligned words overhang what is wanted. That is harmless, except at the two ends of the tensor.
    start = batch[0] * copy.source.outer_stride + batch[1] * copy.source.inner_stride + left
    bottom = gl.minimum(top + _LINES, copy.source.rows) - 1
    width = gl.minimum(copy.source.cols - left, _WORDS * per_word)
    inland = (start + top * copy.source.row_stride >= per_word) & (
        start + bottom * copy.source.row_stride + width + 2 * per_word <= copy.span
    )
    if inland & (copy.source.col_stride == 1):
        _copy_words(copy, words, per_word)
    else:
        parts: gl.tuple = ()  # all loads first: these few blocks would otherwise finish last
        for part in gl.static_range(per_word):
            parts += (strided.load(copy.source, strided.Block(batch, top, left, rows, part * _WORDS + cols)),)
        for part in gl.static_range(per_word):
            strided.store(
                copy.target, strided.Block(batch, top, left, rows, part * _WORDS + cols), parts[part]
            )


@gluon.jit
def _copy_words(copy: Copy, block: strided.Block, per_word: gl.constexpr) -> None:
    """Cut each 8-byte word of the copy from the two aligned words that it straddles."""
    source, present = strided.locate(copy.source, block)
    address = source.to(gl.int64)
    words = (address & -8).to(gl.pointer_type(gl.uint64))
    skip = ((address & 7) * 8).to(gl.uint64)
    low, high = gl.load(words, present, 0), gl.load(words + 1, present & (skip != 0), 0)
    # Shifts by 64 are undefined, hence the two steps.
    word = (low >> skip) | (high << 1 << (63 - skip))
    spare = (
        gl.minimum(gl.maximum(block.left + block.cols + per_word - copy.source.cols, 0), per_word - 1)
        * (64 // per_word)
    ).to(gl.uint64)
    target, inside = strided.locate(copy.target, block)
    gl.store(target.to(gl.pointer_type(gl.uint64)), word << spare >> spare, inside)
