"""The pass that writes a float32 operand's bfloat16 pieces, where TMA can fetch them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from estoc.arch import Machine, Target
from estoc.device import ptx
from estoc.gemm import align, strided
from estoc.gemm import tiling as tilings
from estoc.gemm.problem import Matrix, Problem
from estoc.gemm.reading import Reading, free_slot
from estoc.gemm.split import pieces
from estoc.runtime.launch import Launch

_TILE = (16, 128)  # lines, and their length


@dataclass(frozen=True)
class Cut:
    problem: Problem
    source: Matrix

    @property
    def pairs(self) -> tuple[tuple[Matrix, Matrix], ...]:
        return tuple((self.source, piece) for piece in self.source.pieces)

    def microseconds(self, machine: Machine) -> float:
        size = sum(map(self.problem.bytes_of, (self.source, *self.source.pieces)))
        return 1.5 + size / (machine.target.chip.gbytes_per_s * 900)

    def launch(self, target: Target) -> Launch:
        matrices = (self.source, *self.source.pieces)
        source, *targets = (each if self.source.fast_axis else each.transposed() for each in matrices)
        tiling = tilings.argument(self.problem.copies(source), targets[0].shape, _TILE)
        dependent = target.has("pdl")
        args = (strided.argument(source), tuple(map(strided.argument, targets)), tiling, dependent)
        return Launch(cut_operand, args, target, tiling.blocks.value, dependent=dependent)

    def __str__(self) -> str:
        return f"cutting {'ab'[self.source.slot]} into {len(self.source.pieces)} bfloat16 pieces"


def reading(problem: Problem, sides: Sequence[int] = (0, 1)) -> Reading:
    """Give these operands their `pieces`, which keep their order. They may have any strides."""
    passes, count = [], pieces.count(problem.precision)
    for side in sides:
        source, first = (problem.a, problem.b)[side], free_slot(problem)
        narrow = replace(source, dtype=torch.bfloat16)
        cut = replace(source, pieces=tuple(align.aligned(problem, narrow, first + i) for i in range(count)))
        passes.append(Cut(problem, cut))
        problem = replace(problem, b=cut) if side else replace(problem, a=cut)
    return Reading(problem, tuple(passes))


@triton.jit
def cut_operand(
    source: strided.Strided, targets: tl.tuple, tiling: tilings.Tiling, dependent: tl.constexpr
) -> None:
    if dependent:
        ptx.let_next_kernel_start()
    batch, top, left = tilings.corner(tiling, tl.program_id(0))
    rows, cols = tl.arange(0, tiling.rows)[:, None], tl.arange(0, tiling.cols)[None, :]
    block = strided.Block(batch, top, left, rows, cols)
    if dependent:
        ptx.wait_for_previous_kernel()
    cut = pieces.split(strided.load(source, block), len(targets))
    for piece in tl.static_range(len(targets)):
        strided.store(targets[piece], block, cut[piece])
