"""From finished sums to output values. Serves every mainloop."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.gemm import strided
from estoc.gemm.problem import Problem
from estoc.runtime.launch import Float


class Epilogue(NamedTuple):
    out: strided.Strided
    addends: tuple[strided.Strided, ...]
    scales: tuple[Any, ...]  # alpha, then one for each addend


def argument(problem: Problem) -> Epilogue:
    addends = tuple(strided.argument(matrix, broadcasts=True) for matrix in problem.addends)
    return Epilogue(strided.argument(problem.out), addends, tuple(map(Float, range(1 + len(addends)))))


@triton.jit
def apply(epilogue: Epilogue, block: strided.Block, sums: tl.tensor) -> tl.tensor:
    """The output's values in `block`, rounded once."""
    values = sums * epilogue.scales[0]
    for index in tl.static_range(len(epilogue.addends)):
        values += strided.load(epilogue.addends[index], block).to(tl.float32) * epilogue.scales[1 + index]
    return values.to(epilogue.out.base.dtype.element_ty)


@triton.jit
def store(epilogue: Epilogue, block: strided.Block, sums: tl.tensor) -> None:
    strided.store(epilogue.out, block, apply(epilogue, block, sums))
