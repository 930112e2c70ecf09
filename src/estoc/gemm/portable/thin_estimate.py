"""Predicted microseconds of the thin schedule, in the form that `hopper.estimate` has.

The limits are an SM's instructions, a block's latency, and memory.
"""

from typing import Any, NamedTuple

from estoc.arch import Machine
from estoc.gemm.config import Config
from estoc.gemm.hopper.estimate import blend
from estoc.gemm.partition import Partition, cdiv
from estoc.gemm.problem import Matrix, Problem


class Rates(NamedTuple):
    """Microseconds for each unit named, or else pure numbers. Fitted on an H100 SXM."""

    launch: float = 1.77
    load: float = 0.00196  # a warp's instruction
    line: float = 0.000889  # 128 bytes that a load touches
    mma: float = 1.23e-06  # one term
    fma: float = 4.9e-06
    fma_load: float = 0.000336  # a warp's word from shared memory
    row_fma: float = 1.21e-05  # in a tile of one row
    store: float = 0.00255  # a warp's instruction
    tile: float = 0.0298  # for each warp
    step_latency: float = 0.343
    staged_latency: float = 0.134  # in its place, if loads run ahead
    crowding: float = 0.00253  # for each tile that reads the same lines past the L1
    alone: float = 2.98  # how much longer a warp takes over its work than its SM would
    memory: float = 1.17  # over the data sheet's time
    reread: float = 0.34  # the same, for sectors that several tiles read
    rewrite: float = 0.448  # and that several write
    split: float = 2.07
    round: float = 0.202  # of loading parts
    part: float = 0.00734
    stream: float = 1.08
    norm: float = 2.83  # stands for max()


RATES = Rates()


class Load(NamedTuple):
    """Counts are for one step or tile, and times for the whole launch at the data sheet's bandwidth."""

    loads: Any
    lines: Any
    mmas: Any
    fmas: Any
    fma_loads: Any
    row_fmas: Any
    stores: Any
    warps: Any
    staged: Any
    crowd: Any
    steps: Any  # in one place on an SM
    tiles: Any
    sm_steps: Any  # on the busiest SM
    sm_tiles: Any
    memory: Any
    reread: Any
    rewrite: Any
    split: Any
    rounds: Any
    parts: Any
    stream: Any


def microseconds(load: Load, rates: Rates) -> Any:
    step = load.loads * rates.load + load.lines * rates.line + load.mmas * rates.mma
    step += load.fmas * rates.fma + load.fma_loads * rates.fma_load + load.row_fmas * rates.row_fma
    tile = load.stores * rates.store + load.warps * rates.tile
    waiting = rates.step_latency + load.staged * (rates.staged_latency - rates.step_latency)
    latency = load.steps * (waiting + rates.alone * step / load.warps)
    latency += load.tiles * rates.alone * tile / load.warps
    memory = load.memory * rates.memory + load.reread * rates.reread + load.rewrite * rates.rewrite
    adding = rates.split + load.rounds * rates.round + load.parts * rates.part + load.stream * rates.stream
    work = blend(
        rates.norm, load.sm_steps * step + load.sm_tiles * tile, latency, memory, load.crowd * rates.crowding
    )
    return rates.launch + work + load.split * adding


def loads(config: Config, problem: Problem) -> float:
    """The warps' load instructions in one step."""
    m, n, k = config.tile
    return k * (m / problem.a.run + n / problem.b.run) / 32


def _traffic(matrix: Matrix, block: tuple[int, int]) -> tuple[float, float]:
    """The lines of 128 bytes that a typical block of it touches, and the bytes of their sectors."""
    sizes = [size / cdiv(size or 1, side) for size, side in zip(matrix.shape, block, strict=True)]
    fast, itemsize = matrix.fast_axis, matrix.dtype.itemsize
    length, count = sizes[fast] * itemsize * min(8, matrix.strides[fast] or 1), sizes[1 - fast]
    pitch = matrix.strides[1 - fast] * itemsize
    if pitch <= length:  # the rows lie end to end
        return max(1, length * count / 128), length * count
    aligned = pitch & -pitch
    return count * max(1, (length + max(0, 128 - aligned)) / 128), count * (length + max(0, 32 - aligned))


def load_of(
    config: Config, problem: Problem, partition: Partition, machine: Machine, warps: int, depth: int
) -> Load:
    """The fix-up loads `depth` parts at once."""
    grid, (m, n, k) = partition.grid, config.tile
    tiles, sm_tiles = (
        cdiv(partition.whole_tiles, partition.resident),
        cdiv(partition.whole_tiles, machine.sms),
    )
    steps, sm_steps = tiles * grid.k_steps, sm_tiles * grid.k_steps
    if partition.units:
        run, pieces = cdiv(partition.split_tiles * grid.k_steps, partition.units), 2 - partition.aligned
        together = cdiv(partition.units, machine.sms)
        steps, sm_steps = steps + run, sm_steps + run * together
        tiles, sm_tiles = tiles + pieces, sm_tiles + pieces * together
    lines, read = map(sum, zip(_traffic(problem.a, (m, k)), _traffic(problem.b, (n, k)), strict=True))
    _, written = _traffic(problem.out, (m, n))
    operands, out = problem.bytes_of(problem.a) + problem.bytes_of(problem.b), problem.bytes_of(problem.out)
    each_byte, parts = 1e-3 / machine.target.chip.gbytes_per_s, partition.units / (partition.split_tiles or 1)
    by_fma = m > 1 and problem.kind == "fp32"
    return Load(
        loads=loads(config, problem),
        lines=lines,
        mmas=(m > 1 and not by_fma) * m * n * k,
        fmas=by_fma * m * n * k,
        fma_loads=by_fma * k * (m * n * warps / 8) ** 0.5,
        row_fmas=(m == 1) * n * k,
        stores=m * n / problem.out.run / 32,
        warps=warps,
        staged=config.stages > 1 and m > 1,
        crowd=(config.stages > 1 and m > 1 and problem.b.vectorised) * grid.tiles_m,
        steps=steps,
        tiles=tiles,
        sm_steps=sm_steps,
        sm_tiles=sm_tiles,
        memory=(operands + out) * each_byte,
        reread=max(0, grid.tiles * grid.k_steps * read - operands) * each_byte,
        rewrite=max(0, grid.tiles * written - out) * each_byte,
        split=bool(partition.units),
        rounds=parts / depth,
        parts=parts,
        stream=not partition.aligned,
    )
