"""Rewrite a narrow operand in a wider type, for tensor cores that cannot take it as it is."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from estoc.arch import Machine, Target
from estoc.device import passes
from estoc.formats.catalog import E8M0, find
from estoc.formats.elements import E2M1, E2M3, E3M2, E4M3
from estoc.gemm import align, encoded, strided
from estoc.gemm import tiling as tilings
from estoc.gemm.problem import Matrix, Problem
from estoc.gemm.reading import Reading, free_slot
from estoc.runtime.launch import Launch


@dataclass(frozen=True)
class Widen:
    problem: Problem
    source: Matrix
    copy: Matrix

    @property
    def pairs(self) -> tuple[tuple[Matrix, Matrix], ...]:
        return ((self.source, self.copy),)

    def microseconds(self, machine: Machine) -> float:
        size = self.problem.bytes_of(self.source) + self.problem.bytes_of(self.copy)
        return 1 + size / (machine.target.chip.gbytes_per_s * 800)

    def launch(self, target: Target) -> Launch:
        tile = (8, 256) if self.source.fast_axis else (64, 64)
        tiling = tilings.argument(self.problem.copies(self.copy), self.copy.shape, tile)
        dependent = target.has("pdl")
        args = (
            encoded.argument(self.source, target, folded=not self.copy.encoding),
            strided.argument(self.copy),
            tiling,
            dependent,
        )
        return Launch(widen_operand, args, target, tiling.blocks.value, dependent=dependent)

    def __str__(self) -> str:
        return f"a {self.copy.type_name} copy of the {self.source.type_name} operand"


def holds(operand: Matrix, dtype: torch.dtype) -> bool:
    """Whether `dtype` has room for the operand's values with their block scales, or in FP8 without them.

    Only bfloat16's range limits MX values: it drops bits below 2^-133, which FP8 under the least scales has.
    """
    scales = operand.encoding.format.scale_dtype if operand.encoding else None
    if dtype == torch.float8_e4m3fn:
        return scales == E8M0 and encoded.element_of(operand) in (E2M1, E2M3, E3M2, E4M3)
    return scales != torch.float32 and (scales != E8M0 or dtype != torch.float16)


def reading(problem: Problem, side: int, dtype: torch.dtype) -> Reading:
    """Put a copy in place of operand a (side 0) or b: contiguous along K, aligned, and padded with zeros.

    A 16-bit or 32-bit copy has the block scales applied. An e4m3 copy is MXFP8, under the source's scales.
    """
    source = (problem.a, problem.b)[side]
    if not holds(source, dtype):
        raise ValueError(f"{dtype} cannot hold {source.type_name} exactly")
    shape = (source.shape[0], source.depth)
    copy = align.aligned(problem, Matrix(0, dtype, shape, (0, 1), _batch(source)), free_slot(problem))
    if source.encoding and dtype.itemsize == 1:
        copy = replace(copy, encoding=replace(source.encoding, format=find("mxfp8")))
    read = replace(problem, b=copy) if side else replace(problem, a=copy)
    return Reading(read, (Widen(problem, source, copy),))


def _batch(operand: Matrix) -> tuple[int, int]:
    """Non-zero along each batch axis on which the codes or their scales change."""
    scales = operand.encoding.scales if operand.encoding else operand
    own, shared = operand.batch_strides, scales.batch_strides
    return own[0] or shared[0], own[1] or shared[1]


@triton.jit
def widen_operand(
    source: encoded.Encoded, copy: strided.Strided, tiling: tilings.Tiling, dependent: tl.constexpr
) -> None:
    passes.begin(dependent)
    batch, top, left = tilings.corner(tiling, tl.program_id(0))
    rows, cols = tl.arange(0, tiling.rows)[:, None], tl.arange(0, tiling.cols)[None, :]
    values = encoded.values(source, encoded.Lines(batch, top, rows), left, tiling.cols)
    strided.store(copy, strided.Block(batch, top, left, rows, cols), values.to(copy.base.dtype.element_ty))
