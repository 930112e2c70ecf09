"""From finished sums to output values. Serves every mainloop."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.gemm import strided
from estoc.gemm.problem import Problem
from estoc.runtime.launch import Float


class Factor(NamedTuple):
    matrix: strided.Strided
    uniform: Any  # one number for the whole output
    divides: Any


class Epilogue(NamedTuple):
    out: strided.Strided
    factors: tuple[Factor, ...]
    addends: tuple[strided.Strided, ...]
    scales: tuple[Any, ...]  # alpha, then one for each addend


def argument(problem: Problem) -> Epilogue:
    factors = tuple(
        Factor(strided.argument(each.matrix, broadcasts=True), not any(each.matrix.strides), each.divides)
        for each in problem.factors
    )
    addends = tuple(strided.argument(matrix, broadcasts=True) for matrix in problem.addends)
    scales = tuple(map(Float, range(1 + len(addends))))
    return Epilogue(strided.argument(problem.out), factors, addends, scales)


@triton.jit
def _factor(factor: Factor, block: strided.Block) -> tl.tensor:
    if factor.uniform:
        values = tl.load(factor.matrix.base)
    else:
        pointers, inside = strided.locate(factor.matrix, block)
        values = tl.load(pointers, inside, 1)
    if factor.divides:
        values = tl.div_rn(1.0, values)
    return values


@triton.jit
def apply(epilogue: Epilogue, block: strided.Block, sums: tl.tensor) -> tl.tensor:
    """The output's values in `block`, rounded once. An int32 output is exact."""
    wide: tl.constexpr = tl.int32 if epilogue.out.base.dtype.element_ty == tl.int32 else tl.float32
    values = sums.to(wide)
    for index in tl.static_range(len(epilogue.factors)):
        values *= _factor(epilogue.factors[index], block)
    values *= epilogue.scales[0].to(wide)
    for index in tl.static_range(len(epilogue.addends)):
        values += strided.load(epilogue.addends[index], block).to(wide) * epilogue.scales[1 + index].to(wide)
    return values.to(epilogue.out.base.dtype.element_ty)


@triton.jit
def store(epilogue: Epilogue, block: strided.Block, sums: tl.tensor) -> None:
    strided.store(epilogue.out, block, apply(epilogue, block, sums))
