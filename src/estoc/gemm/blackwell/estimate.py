"""A product's time on Blackwell, from data sheets and round guesses. Nothing here was measured on one."""

from typing import NamedTuple

from estoc.arch import Machine
from estoc.gemm.config import Config
from estoc.gemm.partition import Partition, cdiv
from estoc.gemm.problem import Problem

_LAUNCH_MICROSECONDS = 3
_MEETING_MICROSECONDS = 2  # for the parts of a split tile
_BYTES_PER_MICROSECOND = 100_000  # between one SM and the L2: about 64 a cycle


class Costs(NamedTuple):
    """What a format changes."""

    passes: float  # the tensor cores' time, over that of 16-bit operands
    stage_bytes: int
    strips: int
    overlaps: bool  # whether the next tile's MMAs can start before the sums have been read


def estimate(config: Config, problem: Problem, partition: Partition, machine: Machine, costs: Costs) -> float:
    chip, grid, (m, n, k) = machine.target.chip, partition.grid, config.tile
    multiplying = costs.passes * 2 * m * n * k / config.sms / (chip.tflops * 1e6 / chip.sms)
    step = max(multiplying, costs.stage_bytes / _BYTES_PER_MICROSECOND)
    moving_sums = grid.partial_bytes / config.blocks / _BYTES_PER_MICROSECOND
    writing = moving_sums * problem.out.dtype.itemsize / 4

    # Every epilogue but the last runs under the next mainloop, if the sums have two buffers.
    tile = max(grid.k_steps * step, writing) if costs.overlaps else grid.k_steps * step + writing
    time = writing + cdiv(partition.whole_tiles, partition.resident) * tile
    if partition.units:
        steps = cdiv(partition.split_tiles * grid.k_steps, partition.units)
        parts = cdiv(partition.units, partition.split_tiles)
        time += cdiv(partition.units, partition.resident) * (steps * step + moving_sums)
        time += _MEETING_MICROSECONDS * costs.strips  # the strips meet in turn
        time += moving_sums * max(1, parts / 8)  # up to 8 blocks share the adding
    memory = sum(map(problem.bytes_of, (problem.a, problem.b, problem.out))) / (chip.gbytes_per_s * 1e3)
    return _LAUNCH_MICROSECONDS + max(time, memory)
