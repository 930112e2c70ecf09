"""The portable kernel's step for float32 without the tensor cores.

Triton stages such an operand in shared memory in the order in which threads hold it, with no swizzle. If
b lies along K, every column of the tile then begins in the same bank, which halves the speed. So threads
turn it first, by taking its columns in pairs. That spills in a pipeline, and is done only with one stage.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.gemm import scheduler
from estoc.gemm.config import Config
from estoc.gemm.portable.kernel import Mainloop, load_step
from estoc.gemm.problem import Problem


class Format(NamedTuple):
    by_steps: Any  # each step is summed by itself, which rounds less
    turns: Any


def serves(problem: Problem) -> bool:
    return problem.kind == "fp32" and not problem.precision


def needs_turning(problem: Problem) -> bool:
    """A gate's columns come in an order of their own, and are left alone."""
    return serves(problem) and problem.b.fast_axis == 1 and problem.pairing(1) == 1


def argument(config: Config, problem: Problem, by_steps: bool = False) -> Format:
    return Format(by_steps, needs_turning(problem) and config.stages == 1)


@triton.jit
def multiply(mainloop: Mainloop, work: scheduler.Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    sums = tl.zeros((rows.shape[0], cols.shape[1]), tl.float32)
    for k in range(work.k_begin, work.k_end):
        if mainloop.format.turns:
            even = 2 * tl.arange(0, cols.shape[1] // 2)[None, :]
            a, left = load_step(mainloop, work, k, rows, even)
            _, right = load_step(mainloop, work, k, rows, even + 1)
            b = tl.join(left, right).reshape(mainloop.tile_k, cols.shape[1])
        else:
            a, b = load_step(mainloop, work, k, rows, cols)
        if mainloop.format.by_steps:  # Triton would undo a plain addition
            sums = tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, sums)
        else:
            sums = tl.dot(a, b, sums, input_precision="ieee")
    return sums
