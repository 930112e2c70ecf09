"""Which kernels can apply a gated activation. Every kernel can apply the others."""

from dataclasses import replace

from estoc.arch import Machine
from estoc.errors import UnsupportedError
from estoc.gemm import builder
from estoc.gemm.blackwell.backend import Blackwell
from estoc.gemm.builder import Choice
from estoc.gemm.hopper import weaving
from estoc.gemm.options import Options
from estoc.gemm.problem import Problem
from estoc.gemm.sparse.portable import PortableSparse

_NEAREST = "the product without its activation"
_LEAST_LINE = 32  # bytes of a chunk on its way out: the narrowest swizzle


class UnfusedError(UnsupportedError):
    """The product and its gate take a launch each."""


def candidates(problem: Problem, machine: Machine, options: Options) -> list[Choice]:
    if not (problem.activation and problem.activation.gated):
        return list(builder.candidates(problem, machine, options))
    if problem.kind == "fp32" and builder.choose(_ungated(problem), machine, options).parts:
        raise UnfusedError("the product is computed in slabs", _NEAREST)
    choices = list(builder.candidates(problem, machine, options))
    if fused := [choice for choice in choices if not _obstacle(choice)]:
        return fused
    raise UnfusedError(str(_obstacle(min(choices, key=builder.rank))), _NEAREST)


def _ungated(problem: Problem) -> Problem:
    sums = replace(problem.out, shape=(problem.m, problem.n))
    return replace(problem, out=sums, addends=(), activation=None)


def _obstacle(choice: Choice) -> str | None:
    config, problem, backend = choice.config, choice.problem, choice.backend
    assert problem.activation
    if config.backend == "portable" and not isinstance(backend, PortableSparse):
        return None
    cols = config.tile[1] & -config.tile[1]
    if isinstance(backend, Blackwell):
        cols = min(cols, backend.widest_chunk)
        if problem.activation.axis == 0 and config.blocks > 1:
            return "a Blackwell cluster pairs columns, not rows"
    if problem.activation.axis and cols // 2 * problem.out.dtype.itemsize < _LEAST_LINE:
        return f"the kernel writes lines of at least {_LEAST_LINE} bytes"
    if not problem.activation.woven:
        return None
    if config.backend == "hopper":
        return weaving.obstacle(config, problem)
    return f"this {config.backend} kernel reads a weight's rows only in order"
