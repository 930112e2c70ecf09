"""16-bit products on chips whose warps each issue their own MMAs: sm_80 to sm_89, sm_120 and sm_121."""

import math
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from estoc.arch import Machine, Target
from estoc.gemm import scheduler, strided
from estoc.gemm.config import Config
from estoc.gemm.partition import Partition, cdiv
from estoc.gemm.portable.backend import Portable
from estoc.gemm.portable.kernel import Mainloop
from estoc.gemm.problem import Problem

_RESERVED_BYTES = 1024  # by the driver, for each block


class ByWarps(Portable):
    """Two or three blocks of four warps share an SM, so one's loads and stores hide under another's MMAs."""

    kinds = ("dense",)

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if target.has("wgmma") or target.has("tcgen05"):
            return f"{target} has larger MMAs"
        return super().refusal(problem, target)

    def menu(self, problem: Problem, target: Target, batch_invariant: bool) -> Iterator[Config]:
        for config in super().menu(problem, target, batch_invariant):
            m, n, k = config.tile
            shapes = (((m, n, k), 4), ((m, n, k), 3), ((m, n, k // 2), 4))
            trials = (Config(self.name, tile, stages, "multistage") for tile, stages in shapes)
            yield next(each for each in trials if _fitting(each, problem, target) > 1)

    def warps(self, config: Config, problem: Problem) -> int:
        return 4

    def registers(self, config: Config, problem: Problem) -> tuple[int | None, int]:
        return 168 if config.tile[:2] == (64, 64) else None, 32

    def resident(self, config: Config, problem: Problem, machine: Machine) -> int:
        by_registers = 512 // (self.registers(config, problem)[0] or 256)
        return machine.sms * max(1, min(by_registers, _fitting(config, problem, machine.target)))

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        """The data sheet's rates, with overheads fitted to the sm_80 build on an H100."""
        chip, grid, (m, n, k) = machine.target.chip, partition.grid, config.tile
        step, outputs = 1.5 * m * n * k * chip.sms / (chip.tflops * 1e6) + 2.5e-5 * (m + n) * k, m * n / 4096

        def wave(blocks: int, steps: int) -> float:
            together = cdiv(blocks, machine.sms)  # a block that is alone on its SM leaves it partly idle
            return steps * step * math.hypot(together, 0.87) + 0.73 * outputs if blocks else 0

        full, last = divmod(partition.whole_tiles, partition.resident)
        time = full * wave(partition.resident, grid.k_steps) + wave(last, grid.k_steps)
        if partition.units:
            time += wave(partition.units, cdiv(partition.split_tiles * grid.k_steps, partition.units))
            time += 3.2 + outputs * (0.14 + 0.046 * partition.units / partition.split_tiles)
            time += 0 if partition.aligned else 3.8
            time *= 4 if self.is_crowded(config, problem) else 1  # it spills, so only if asked for
        memory = sum(map(problem.bytes_of, (problem.a, problem.b, problem.out))) / (chip.gbytes_per_s * 900)
        return 2.9 + (time**3 + memory**3) ** (1 / 3)

    def step(self, config: Config, problem: Problem) -> tuple[Any, Any]:
        return _multiply, ()

    def blocks(self, config: Config, problem: Problem, partition: Partition) -> int:
        return partition.grid.tiles


@triton.jit
def _multiply(mainloop: Mainloop, work: scheduler.Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """Lines past the edge wrap round, and reach only sums that are not written. So only K takes a mask."""
    rows, cols = (work.row + rows) % mainloop.a.rows, (work.col + cols) % mainloop.b.cols
    sums, zero = tl.zeros((rows.shape[0], cols.shape[1]), tl.float32), work.row * 0
    depth = tl.arange(0, mainloop.tile_k)
    # They differ if only one is a padded copy.
    a_depth, b_depth = strided.extents(mainloop.a, work.batch)[1], strided.extents(mainloop.b, work.batch)[0]
    for k in range(work.k_begin, work.k_end):
        start = k * mainloop.tile_k
        a, _ = strided.locate(mainloop.a, strided.Block(work.batch, zero, start, rows, depth[None, :]))
        b, _ = strided.locate(mainloop.b, strided.Block(work.batch, start, zero, depth[:, None], cols))
        a, b = (
            tl.load(a, depth[None, :] < a_depth - start, 0),
            tl.load(b, depth[:, None] < b_depth - start, 0),
        )
        sums = tl.dot(a, b, sums)
    return sums


def _fitting(config: Config, problem: Problem, target: Target) -> int:
    """Blocks in an SM's shared memory. Triton keeps one stage in registers."""
    size = (config.stages - 1) * config.stage_bytes(problem)
    return (target.chip.shared_bytes + _RESERVED_BYTES) // (size + _RESERVED_BYTES)
