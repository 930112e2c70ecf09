"""The portable kernel for products with little arithmetic: small tiles, many to an SM, read where they lie.

A tile one row tall is multiplied without the tensor cores.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from estoc.arch import Machine, Target
from estoc.gemm import scheduler, strided
from estoc.gemm.config import Config, KernelSchedule
from estoc.gemm.options import Options
from estoc.gemm.partition import Partition, cdiv
from estoc.gemm.portable.backend import Portable
from estoc.gemm.portable.kernel import Mainloop, multiply
from estoc.gemm.problem import Problem
from estoc.gemm.reading import Reading

# With their warps: if both operands can be read in vectors, and if not.
TILES = {
    (16, 16, 16): (1, 1),
    (16, 16, 64): (1, 2),
    (16, 16, 256): (4, 4),
    (32, 32, 32): (2, 4),
    (32, 32, 128): (4, 4),
    (64, 16, 16): (1, 2),
    (64, 16, 64): (4, 4),
    (64, 64, 16): (4, 4),
    (64, 64, 64): (4, 4),
    (128, 16, 16): (2, 4),
    (1, 1, 8192): (8, 8),
    (1, 4, 1024): (4, 8),
    (1, 16, 256): (8, 8),
    (1, 64, 64): (4, 8),
}
FLOAT32_TILES = {(8, 8, 16): (1, 1), (32, 8, 16): (1, 1)}  # FMAs on padding take time
_STAGES = 2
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
        aligned = problem.a.vectorised and problem.b.vectorised
        for tile in _tiles(problem):
            m, n, _ = tile
            # The model overrates large tiles where TMA could serve, and MMAs on a row of scalar loads.
            if m * n == 64 * 64 if aligned else m > short == 1 and min(long, problem.k) > 64:
                continue
            sizes = (short, long, problem.k) if m == 1 else (long, short, problem.k)
            padded = any(side > max(16, 4 * size) for side, size in zip(tile, sizes, strict=True))
            if not padded and (m > 1 or short == 1) and (n > 1 or long == 1):
                yield Config(self.name, tile, _STAGES, "thin", sizes[0] != problem.m)

    def broken_rule(self, config: Config, problem: Problem, target: Target) -> str | None:
        if config.tile not in _tiles(problem) or config.cluster != (1, 1) or config.stages != _STAGES:
            tiles = ", ".join(map(str, _tiles(problem)))
            return f"the thin schedule has no clusters, {_STAGES} stages, and one of the tiles {tiles}"
        return None

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int:
        return _STAGES

    def reading(self, problem: Problem) -> Reading:
        return Reading(problem)

    def warps(self, config: Config, problem: Problem) -> int:
        return _tiles(problem)[config.tile][not (problem.a.vectorised and problem.b.vectorised)]

    def registers(self, config: Config, problem: Problem) -> tuple[int, int]:
        (m, n, k), warps = config.tile, self.warps(config, problem)
        # Each load keeps an address and its value, and a lone row keeps a sum for each product.
        held = 3 * _loads(config, problem) + m * n * (k if m == 1 else 1) / 32
        return 128 if held <= 104 * warps else 255, 8 * warps

    def resident(self, config: Config, problem: Problem, machine: Machine) -> int:
        staged = 0 if config.tile[0] == 1 else _STAGES * config.stage_bytes(problem)
        by_memory = machine.target.chip.shared_bytes // (staged + 1024)
        by_registers = 2048 // (self.warps(config, problem) * self.registers(config, problem)[0])
        return machine.sms * max(1, min(by_memory, by_registers))

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        """Fitted on an H100. The limits are an SM's instructions, a block's latency, and memory."""
        grid, (m, n, k), warps = partition.grid, config.tile, self.warps(config, problem)
        term = 0 if m == 1 else 1.1e-5 if problem.kind == "fp32" else 3.7e-7
        tiles = cdiv(partition.whole_tiles, partition.blocks)
        steps, adding = tiles * grid.k_steps, 0.0
        if partition.units:
            tiles += 1 if partition.aligned else 2
            steps += cdiv(partition.split_tiles * grid.k_steps, partition.units)
            at_once = max(2, min(32, 1024 * warps // (m * min(n, 8))))
            adding = (
                2 + 0.43 * partition.units / partition.split_tiles / at_once + 3 * (not partition.aligned)
            )
        work = steps * (0.00146 * _loads(config, problem) + term * m * n * k)
        work += tiles * (6.7e-5 * m * n / problem.out.run + 0.059 * warps)
        size = sum(map(problem.bytes_of, (problem.a, problem.b, problem.out)))
        lines = (problem.m * grid.tiles_n + problem.n * grid.tiles_m) * problem.batches
        memory = (size + lines * problem.k * problem.a.dtype.itemsize) / (
            machine.target.chip.gbytes_per_s * 1550
        )
        limits = (work * cdiv(partition.blocks, machine.sms), 0.61 * steps + 4.7 * work / warps, memory)
        return _FAVOUR * (1.6 + math.hypot(*limits) + adding)

    def step(self, config: Config, problem: Problem) -> tuple[Any, Any]:
        by_steps = problem.kind == "fp32" and problem.k > _LONG_CHAIN
        return _one_row if config.tile[0] == 1 else multiply, (True,) * by_steps


def _loads(config: Config, problem: Problem) -> float:
    """The warps' load instructions in one step."""
    m, n, k = config.tile
    return k * (m / problem.a.run + n / problem.b.run) / 32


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
