"""Copy an operand so that it is contiguous in K, which is how tensor cores take 8-bit and 32-bit ones."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from estoc.arch import Machine, Target
from estoc.device import passes
from estoc.gemm import align, strided
from estoc.gemm import tiling as tilings
from estoc.gemm.problem import Matrix, Problem
from estoc.gemm.reading import Reading, free_slot
from estoc.runtime.launch import Launch


@dataclass(frozen=True)
class Transpose:
    problem: Problem
    pairs: tuple[tuple[Matrix, Matrix], ...]

    def microseconds(self, machine: Machine) -> float:
        return align.Align(self.problem, self.pairs).microseconds(machine)

    def launch(self, target: Target) -> Launch:
        ((source, copy),) = self.pairs
        side, dtype = (128, torch.uint8) if source.dtype.itemsize == 1 else (64, source.dtype)
        tiling = tilings.argument(self.problem.copies(source), copy.shape, (side, side))
        matrices = (strided.argument(replace(each, dtype=dtype)) for each in (source, copy))
        dependent = target.has("pdl")
        args = (*matrices, tiling, dependent)
        return Launch(transpose_operand, args, target, tiling.blocks.value, dependent=dependent)

    def __str__(self) -> str:
        return f"a copy of {'ab'[self.pairs[0][0].slot]} that is contiguous in K"


def reading(problem: Problem, sides: str = "ab") -> Reading:
    """Both operands for TMA, and these `sides` with K as their fast axis."""
    result = Reading(problem)
    for side in sides:
        source = getattr(problem, side)
        if source.fast_axis == 0:
            lines = replace(source, strides=(source.shape[1], 1))
            copy = align.aligned(problem, lines, free_slot(result.problem))
            copying = Transpose(problem, ((source, copy),))
            result = result.then(Reading(replace(result.problem, **{side: copy}), (copying,)))  # type: ignore[arg-type]
    return result.then(align.reading(result.problem, lambda operand: operand.mappable))


@triton.jit
def transpose_operand(
    source: strided.Strided, copy: strided.Strided, tiling: tilings.Tiling, dependent: tl.constexpr
) -> None:
    batch, top, left = tilings.corner(tiling, tl.program_id(0))
    steps = tl.arange(0, tiling.rows)
    block = strided.Block(batch, top, left, steps[:, None], steps[None, :])
    passes.begin(dependent)
    strided.store(copy, block, strided.load(source, block))
