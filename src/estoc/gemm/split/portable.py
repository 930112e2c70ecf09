"""Split float32, and TF32, in the portable kernel. Both operands are cut in registers, so none is copied."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from estoc.arch import Machine, Target
from estoc.gemm import scheduler
from estoc.gemm.config import Config
from estoc.gemm.partition import Partition
from estoc.gemm.portable.backend import Portable
from estoc.gemm.portable.kernel import Mainloop, load_step
from estoc.gemm.problem import Kind, Problem
from estoc.gemm.reading import Reading
from estoc.gemm.split import format, pieces, repair

_TILES = ((64, 64, 32), (32, 32, 32))
_STAGES = 3


class PortableSplit(Portable):
    kinds: tuple[Kind, ...] = ("fp32",)

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return None if problem.precision == "tf32" else pieces.refusal(problem, "these portable kernels")

    def reading(self, problem: Problem) -> Reading:
        return Reading(problem)

    def menu(self, problem: Problem, target: Target, batch_invariant: bool) -> Iterator[Config]:
        for tile in _TILES[:1] if batch_invariant else _TILES:
            yield Config(self.name, tile, _STAGES, "multistage")

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int:
        # The pieces pass through shared memory on their way to the tensor cores.
        return super().most_stages(config, problem, shared_bytes - 3 * config.stage_bytes(problem) // 2)

    def resident(self, config: Config, problem: Problem, machine: Machine) -> int:
        return super().resident(replace(config, stages=config.stages + 1), problem, machine)

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        """A product of 16-bit floats that is so many times as deep."""
        count = 2 if problem.precision == "tf32" else len(pieces.products(problem.precision))
        m, n, k = config.tile
        narrow = replace(problem, a=replace(problem.a, dtype=torch.bfloat16))
        return super().microseconds(replace(config, tile=(m, n, k * count)), narrow, partition, machine)

    def step(self, config: Config, problem: Problem) -> tuple[Any, Any]:
        if problem.precision == "tf32":
            return multiply_tf32, ()
        return multiply, format.argument(config, problem)


@triton.jit
def multiply(mainloop: Mainloop, work: scheduler.Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    total = tl.zeros((rows.shape[0], cols.shape[1]), tl.float32)
    part = total
    for k in range(work.k_begin, work.k_end):
        a, b = load_step(mainloop, work, k, rows, cols)
        left, right = pieces.split(a, mainloop.format.pieces), pieces.split(b, mainloop.format.pieces)
        for index in tl.static_range(len(mainloop.format.products)):
            part = tl.dot(
                left[mainloop.format.products[index][0]], right[mainloop.format.products[index][1]], part
            )
        total, part = pieces.promote(total, part)
    return repair.finish(mainloop.format.repair, work, (total,), rows, cols)[0]


@triton.jit
def multiply_tf32(mainloop: Mainloop, work: scheduler.Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    sums = tl.zeros((rows.shape[0], cols.shape[1]), tl.float32)
    for k in range(work.k_begin, work.k_end):
        a, b = load_step(mainloop, work, k, rows, cols)
        sums = tl.dot(a, b, sums, input_precision="tf32")
    return sums
