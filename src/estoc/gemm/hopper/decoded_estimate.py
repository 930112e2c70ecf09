"""Predicted microseconds of the Hopper kernel with a quantised weight, in the form that `estimate` has.

Decoding and the MMAs hardly overlap, so their times add up.
"""

from typing import Any, NamedTuple

from estoc.arch import Machine
from estoc.gemm.config import Config
from estoc.gemm.hopper import estimate, geometry
from estoc.gemm.partition import Partition, cdiv
from estoc.gemm.problem import Problem


class Rates(NamedTuple):
    """Microseconds for each unit named, or else pure numbers. Fitted on an H100 SXM."""

    launch: float = 2.41
    decode: float = 0.0156  # 64 x 16 weights
    few_rows_decode: float = 0.0131
    scale_sums: float = 0.000255  # extra, for each column
    mma: float = 0.000194  # the same weights, times one column
    step: float = 0.13
    alone: float = 1.19  # the slowdown of a warpgroup that has an SM to itself
    throttle: float = 0.135  # and that with all SMs busy
    read: float = 0.335  # a megabyte from memory
    short_read: float = 0.0079  # extra, if a step takes only 128 bytes of each line
    drain: float = 0.159  # 64 x 64 outputs, through the epilogue
    split: float = 1.07
    partial: float = 0.748  # 64 x 64 sums, out of one block and into another
    part: float = 0.133
    stream: float = 1.82  # the second piece of a Stream-K block
    norm: float = 4.02  # stands for max()


RATES = Rates()


class Load(NamedTuple):
    """Counts are for the busiest SM."""

    steps: Any
    slabs: Any  # of 64 x 16 weights, in a step
    cols: Any
    few_rows: Any
    scales_sums: Any  # how often, in a slab
    alone: Any
    busy: Any  # the share of SMs
    read_mb: Any
    short_mb: Any
    tiles: Any
    outputs: Any  # of a tile, in units of 64 x 64
    split: Any
    parts: Any
    stream: Any


def microseconds(load: Load, rates: Rates) -> Any:
    slab = load.few_rows * rates.few_rows_decode + (1 - load.few_rows) * rates.decode
    slab += load.cols * (rates.mma + load.scales_sums * rates.scale_sums)
    slowdown = (1 + load.alone * (rates.alone - 1)) * (1 + load.busy * rates.throttle)
    work = load.steps * (load.slabs * slab + rates.step) * slowdown
    memory = load.read_mb * rates.read + load.short_mb * rates.short_read
    adding = rates.split + load.parts * rates.part + load.stream * rates.stream
    adding += load.outputs * rates.partial * (1 + load.stream)
    ends = rates.launch + load.tiles * load.outputs * rates.drain + load.split * adding
    return ends + estimate.blend(rates.norm, work, memory)


def load_of(
    config: Config,
    problem: Problem,
    partition: Partition,
    machine: Machine,
    few_rows: bool,
    scales_sums: bool,
) -> Load:
    grid, (m, n, k), encoding = partition.grid, config.tile, problem.a.encoding
    blocks = min(partition.blocks, partition.resident) * config.blocks
    tiles = cdiv(partition.whole_tiles * config.blocks, machine.sms)
    steps = tiles * grid.k_steps
    if partition.units:
        run = cdiv(partition.split_tiles * grid.k_steps, partition.units)
        steps += run * cdiv(partition.units * config.blocks, machine.sms)
    weight = problem.bytes_of(problem.a) / 1e6
    rest = sum(map(problem.bytes_of, (problem.b, problem.out, *([encoding.scales] if encoding else []))))
    return Load(
        steps=steps,
        slabs=m * k / (64 * 16),
        cols=n,
        few_rows=few_rows,
        scales_sums=16 / encoding.format.block[1] if encoding and scales_sums else 0,
        alone=geometry.consumers(config) == 1 and blocks <= machine.sms,
        busy=min(1, blocks / machine.sms),
        read_mb=weight + rest / 1e6,
        short_mb=weight * min(1, 128 / problem.a.line_bytes(k)),
        tiles=tiles,
        outputs=m * n / 64**2,
        split=bool(partition.units),
        parts=partition.units / (partition.split_tiles or 1),
        stream=not partition.aligned,
    )
