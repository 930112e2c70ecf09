"""The cost model: predicted microseconds."""

from estoc.arch import Machine
from estoc.gemm.partition import Partition, cdiv
from estoc.gemm.problem import Matrix, Problem


def copy_microseconds(problem: Problem, sources: list[Matrix], machine: Machine) -> float:
    size = sum(problem.bytes_of(source) for source in sources)
    return 2 + 2 * size / (machine.target.chip.gbytes_per_s * 850) if sources else 0


def microseconds(problem: Problem, partition: Partition, machine: Machine, tile_k: int) -> float:
    grid = partition.grid
    step = max(grid.tile_m * grid.tile_n / 2048, (grid.tile_m + grid.tile_n) / 27) * tile_k / 1600
    waves = cdiv(partition.whole_tiles, partition.blocks)
    time = waves * (grid.k_steps * step + grid.partial_bytes / 1e5)
    if partition.units:
        time += (
            cdiv(partition.split_tiles * grid.k_steps, partition.units) * step + 2 + grid.partial_bytes / 3e4
        )
    memory = sum(map(problem.bytes_of, (problem.a, problem.b, problem.out))) / 3e6
    return 2 + (time**4 + memory**4) ** 0.25
