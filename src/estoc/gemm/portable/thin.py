"""The portable kernel for products with little arithmetic: small tiles, many to an SM, read where they lie.

A tile one row tall is multiplied without the tensor cores.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from estoc.arch import Machine, Target
from estoc.gemm import fixup, scheduler, strided
from estoc.gemm.config import Config, KernelSchedule
from estoc.gemm.options import Options
from estoc.gemm.partition import Partition
from estoc.gemm.portable import fma, thin_estimate
from estoc.gemm.portable.backend import Portable
from estoc.gemm.portable.kernel import Mainloop, multiply
from estoc.gemm.problem import Problem
from estoc.gemm.reading import Reading

# With their warps: if both operands can be read in vectors, and if not.
TILES = {
    (16, 16, 16): (1, 1),
    (16, 16, 64): (1, 2),
    (16, 16, 256): (4, 4),
    (32, 16, 32): (1, 2),
    (32, 32, 32): (2, 4),
    (32, 32, 128): (4, 4),
    (64, 16, 16): (1, 2),
    (64, 16, 64): (4, 4),
    (64, 64, 16): (4, 4),
    (64, 64, 64): (4, 4),
    (128, 16, 16): (2, 4),
    (128, 32, 16): (4, 4),
    (1, 1, 8192): (8, 8),
    (1, 4, 1024): (4, 8),
    (1, 8, 256): (2, 2),
    (1, 16, 256): (8, 8),
    (1, 64, 64): (4, 8),
}
FLOAT32_TILES = {(8, 8, 16): (1, 1), (32, 8, 16): (1, 1)}  # FMAs on padding take time
_MOST_STAGES = 3
_LONG_CHAIN = 128  # of FMAs; beyond it each step is summed by itself
_FAVOUR = 0.85  # the other kernels' models are as much too hopeful about such products


def competes(problem: Problem, options: Options, copies: bool) -> bool:
    """Whether to price these kernels beside the usual ones, which would first make `copies` or not."""
    free = Options(deterministic=options.deterministic, fast_accum=options.fast_accum)
    if options not in (free, replace(free, backend=Thin.name)) or not problem.k:
        return False
    middle, short = sorted((problem.m, problem.n, problem.k))[1], min(problem.m, problem.n)
    if problem.kind == "fp32":
        return middle <= 128 or short <= 16
    # With a few rows the gain is small, and one weight would need too many kernels.
    return middle <= (128 if copies or short <= 16 else 64) or (copies and short == 1)


def _tiles(problem: Problem) -> dict[tuple[int, int, int], tuple[int, int]]:
    return TILES | FLOAT32_TILES if problem.kind == "fp32" else TILES


def _stages(tile: tuple[int, int, int], problem: Problem) -> int:
    """Loads that run ahead pass the L1 by, so a tall product's tiles would queue for b's lines in the L2."""
    short = problem.k <= 2 * tile[2]
    return 1 if short or tile[0] == 1 or fma.needs_turning(problem) else _MOST_STAGES


class Thin(Portable):
    def refusal(self, problem: Problem, target: Target) -> str | None:
        if problem.kind not in self.kinds or problem.precision or problem.groups or problem.pairing(1) > 1:
            return (
                "the thin schedule takes float16, bfloat16 and float32, without precision, groups or a gate"
            )
        return super().refusal(problem, target)

    def schedules(self) -> tuple[KernelSchedule, ...]:
        return ("thin",)

    def menu(self, problem: Problem, target: Target, batch_invariant: bool) -> Iterator[Config]:
        short, long = sorted((problem.m, problem.n))
        for tile in _tiles(problem):
            m, n, _ = tile
            sizes = (short, long, problem.k) if m == 1 else (long, short, problem.k)
            padded = any(side > max(16, 4 * size) for side, size in zip(tile, sizes, strict=True))
            if not padded and (m > 1 or short == 1) and (n > 1 or long == 1):
                swap = sizes[0] != problem.m
                stages = _stages(tile, problem.swapped() if swap else problem)
                yield Config(self.name, tile, stages, "thin", swap)

    def broken_rule(self, config: Config, problem: Problem, target: Target) -> str | None:
        if config.tile not in _tiles(problem) or config.cluster != (1, 1) or config.stages > _MOST_STAGES:
            tiles = ", ".join(map(str, _tiles(problem)))
            return f"the thin schedule has no clusters, 1 to {_MOST_STAGES} stages, and the tiles {tiles}"
        return None

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int:
        return _MOST_STAGES

    def reading(self, problem: Problem) -> Reading:
        return Reading(problem)

    def warps(self, config: Config, problem: Problem) -> int:
        return _tiles(problem)[config.tile][not (problem.a.vectorised and problem.b.vectorised)]

    def registers(self, config: Config, problem: Problem) -> tuple[int, int]:
        (m, n, k), warps = config.tile, self.warps(config, problem)
        # Each load keeps an address and its value, and a lone row keeps a sum for each product.
        held = 3 * thin_estimate.loads(config, problem) + m * n * (k if m == 1 else 1) / 32
        return 128 if held <= 104 * warps else 255, 8 * warps

    def resident(self, config: Config, problem: Problem, machine: Machine) -> int:
        staged = 0 if config.tile[0] == 1 else max(1, config.stages - 1) * config.stage_bytes(problem)
        by_memory = machine.target.chip.shared_bytes // (staged + 1024)
        by_registers = 2048 // (self.warps(config, problem) * self.registers(config, problem)[0])
        return machine.sms * max(1, min(by_memory, by_registers))

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        warps, loading = self.warps(config, problem), self.registers(config, problem)[1]
        depth = fixup.slicing(problem, config.tile[:2], loading)[1]
        load = thin_estimate.load_of(config, problem, partition, machine, warps, depth)
        return _FAVOUR * thin_estimate.microseconds(load, thin_estimate.RATES)

    def blocks(self, config: Config, problem: Problem, partition: Partition) -> int:
        """A block takes about a nanosecond to start, which is too long for the smallest tiles."""
        tiles = partition.grid.tiles
        return min(tiles, 4 * partition.resident) if self.warps(config, problem) == 1 else tiles

    def is_crowded(self, config: Config, problem: Problem) -> bool:
        return True

    def step(self, config: Config, problem: Problem) -> tuple[Any, Any]:
        if config.tile[0] == 1:
            return _one_row, ()
        if problem.kind == "fp32":
            return fma.multiply, fma.argument(config, problem, by_steps=problem.k > _LONG_CHAIN)
        return multiply, ()


@triton.jit
def _one_row(mainloop: Mainloop, work: scheduler.Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    depth = tl.arange(0, mainloop.tile_k)
    sums = tl.zeros((mainloop.tile_k, cols.shape[1]), tl.float32)
    for k in range(work.k_begin, work.k_end):
        start = k * mainloop.tile_k
        a = strided.load(mainloop.a, strided.Block(work.batch, work.row, start, rows, depth[:, None]))
        b = strided.load(mainloop.b, strided.Block(work.batch, start, work.col, depth[:, None], cols))
        sums = tl.fma(a.to(tl.float32), b.to(tl.float32), sums)
    return tl.sum(sums, 0)[None, :]
