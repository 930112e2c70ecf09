"""From finished sums to output values. Serves every mainloop."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.gemm import functions, gates, strided
from estoc.gemm.activation import RUN
from estoc.gemm.problem import Matrix, Problem
from estoc.runtime.launch import Float


class Factor(NamedTuple):
    matrix: strided.Strided
    uniform: Any  # one number for the whole output
    divides: Any


class Roles(NamedTuple):
    """An activation's function, and where each of its kinds of addend ends."""

    active: Any = False
    function: Any = False
    scales: Any = 0
    biases: Any = 0
    extras: Any = 0


class Epilogue(NamedTuple):
    out: strided.Strided
    factors: tuple[Factor, ...]
    addends: tuple[strided.Strided, ...]
    scales: tuple[Any, ...]  # alpha, then one for each addend
    gate: gates.Gate
    roles: Roles


def least_cols(problem: Problem) -> int:
    """Blocks of sums must be whole multiples of this wide, and start on one, to hold each gate's up."""
    return 2 * RUN if problem.pairing(1) == 2 and problem.activation and problem.activation.woven else 2


def argument(problem: Problem, gluon: bool = True) -> Epilogue:
    factors = tuple(
        Factor(strided.argument(each.matrix, broadcasts=True), _is_uniform(each.matrix), each.divides)
        for each in problem.factors
    )
    addends = tuple(strided.argument(matrix, broadcasts=True) for matrix in problem.addends)
    scales, roles = tuple(map(Float, range(1 + len(addends)))), Roles()
    if given := problem.activation:
        function = given.function or functions.identity
        function = functions.BY_NAME[function].forward if isinstance(function, str) else function
        scales, roles = (), Roles(True, function, given.scales, given.before, given.before + given.extras)
    gate = gates.argument(problem, gluon)
    out = strided.argument(problem.out, ragged=problem.ragged_axis(problem.out))
    return Epilogue(out, factors, addends, scales, gate, roles)


def _is_uniform(matrix: Matrix) -> bool:
    return not any(matrix.strides + matrix.batch_strides)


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
    """The output's values for a block of sums, rounded once. A gate halves the block."""
    if epilogue.roles.active:
        return _activate(epilogue, block, sums)
    else:
        return _add(epilogue, block, sums)


@triton.jit
def _activate(epilogue: Epilogue, block: strided.Block, sums: tl.tensor) -> tl.tensor:
    stored, values = gates.stored(epilogue.gate, block), sums.to(tl.float32)
    for index in tl.static_range(len(epilogue.factors)):
        values *= _factor(epilogue.factors[index], stored)
    for index in tl.static_range(epilogue.roles.scales):
        values *= strided.load(epilogue.addends[index], stored).to(tl.float32)
    for index in tl.static_range(epilogue.roles.scales, epilogue.roles.biases):
        values += strided.load(epilogue.addends[index], stored).to(tl.float32)
    inputs: tl.tuple = (values,)
    if epilogue.gate.run:
        inputs = gates.pick(epilogue.gate, block, values, 0), gates.pick(epilogue.gate, block, values, 1)
    for index in tl.static_range(epilogue.roles.biases, epilogue.roles.extras):
        inputs += (_extra(epilogue.addends[index], block, values),)
    results = epilogue.roles.function(*inputs).to(tl.float32)
    place = gates.halved(epilogue.gate, block, results)
    for index in tl.static_range(epilogue.roles.extras, len(epilogue.addends)):
        results += strided.load(epilogue.addends[index], place).to(tl.float32)
    return results.to(epilogue.out.base.dtype.element_ty)


@triton.jit
def _extra(matrix: strided.Strided, block: strided.Block, values: tl.tensor) -> tl.tensor:
    """In the shape of `values`, and as float32 if it is a float."""
    loaded = tl.broadcast(strided.load(matrix, block), values)[0]
    if loaded.dtype.is_floating():
        return loaded.to(tl.float32)
    else:
        return loaded


@triton.jit
def _add(epilogue: Epilogue, block: strided.Block, sums: tl.tensor) -> tl.tensor:
    """An int32 output is exact."""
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
    values = apply(epilogue, block, sums)
    strided.store(epilogue.out, gates.halved(epilogue.gate, block, values), values)
