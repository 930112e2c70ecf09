"""Copy an operand so that it is contiguous in K, which is how tensor cores take 8-bit and 32-bit ones."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from estoc.arch import Machine, Target
from estoc.device import ptx
from estoc.device.divide import Divisor, divide_with_rest, divisor
from estoc.gemm import align, strided
from estoc.gemm.partition import cdiv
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
        (outer, inner), (down, across) = self.problem.copies(source), (cdiv(n, side) for n in copy.shape)
        matrices = (strided.argument(replace(each, dtype=dtype)) for each in (source, copy))
        dependent = target.has("pdl")
        args = (*matrices, divisor(across), divisor(down), divisor(inner), side, dependent)
        return Launch(transpose_operand, args, target, outer * inner * down * across, dependent=dependent)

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
    source: strided.Strided,
    copy: strided.Strided,
    across: Divisor,
    down: Divisor,
    inner_batch: Divisor,
    side: tl.constexpr,
    dependent: tl.constexpr,
) -> None:
    rest, left = divide_with_rest(tl.program_id(0), across)
    rest, top = divide_with_rest(rest, down)
    steps = tl.arange(0, side)
    block = strided.Block(
        divide_with_rest(rest, inner_batch), top * side, left * side, steps[:, None], steps[None, :]
    )
    if dependent:
        ptx.let_next_kernel_start()
        ptx.wait_for_previous_kernel()
    strided.store(copy, block, strided.load(source, block))
