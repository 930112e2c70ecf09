"""Predicted microseconds of the Hopper kernel.

A K step takes as long as its slowest resource, and the launch as long as its busiest block or the memory.
`microseconds` is plain arithmetic, so `tools/fit_hopper.py` can run it on arrays to fit the rates.
"""

from typing import Any, NamedTuple

from estoc.arch import Machine
from estoc.gemm.config import Config
from estoc.gemm.hopper import geometry
from estoc.gemm.partition import Partition, cdiv
from estoc.gemm.problem import Matrix, Problem


class Rates(NamedTuple):
    """Microseconds for each unit named, or else pure numbers. Fitted on an H100 SXM."""

    launch: float = 1.59
    heavy_launch: float = 0.296  # extra, if the next kernel cannot move in until this one has left
    team_launch: float = 0.0634
    mma: float = 0.0653  # 64 x 64 x 64
    narrow_mma: float = 0.0133  # extra for pieces under 128 wide, which reread A
    throttle: float = 0.523  # the slowdown at the power limit, with all SMs busy
    box: float = 0.0132  # starting one copy
    latency: float = 0.681  # of a stage's load
    team_latency: float = 0.166
    queue: float = 1.34  # how many steps' lines wait ahead of a load
    l2_line: float = 9.82e-06  # 128 bytes out of the L2
    off_16: float = 1.05  # the extra cost of a line whose pitch is only a multiple of so many bytes
    off_32: float = 0.28
    off_64: float = 0.232
    outside_line: float = 0.0011  # one that TMA fills with zeros
    first_read: float = 0.0677  # a megabyte of the first step, which nothing overlaps
    read: float = 0.316  # a megabyte from memory
    short_read: float = 0.0453  # extra, when a step takes only 128 bytes of each line
    cached_read: float = 0.17  # a megabyte of a copy that was just written
    reread: float = 1.46  # a megabyte that a later wave needs again, after the L2 has lost it
    write: float = 0.218  # a megabyte of output
    off_write: float = 0.192  # extra, if its lines do not start on 128 bytes
    loose_write: float = 0.2  # extra, if threads store it
    tile: float = 0.0694
    drain: float = 0.174  # 64 x 64 outputs, through the epilogue
    loose_drain: float = 0.0829  # extra, if threads store them
    narrow_drain: float = 0.0568  # extra, if they also do so in short runs
    pingpong_drain: float = 0.462  # the share that ping-pong does not hide
    split: float = 1.36
    claim: float = 0.943
    partial: float = 0.203  # 64 x 64 sums, out of one block and into another
    all_partials: float = 0.137  # a megabyte of them, over the whole GPU
    part: float = 0.0279  # reading one more part of a block's slices
    stream: float = 1.23  # the second piece of a Stream-K block
    skew: float = 0.00886  # the share by which Stream-K's steps are slower
    # Limits overlap imperfectly, and less so in short launches. Norms with these exponents stand for max().
    step_norm: float = 2.01
    long_step_norm: float = 5.19
    total_norm: float = 2.39
    long_total_norm: float = 3.52


RATES = Rates()


class Load(NamedTuple):
    """What a launch asks of the GPU. Counts are for one block and one K step, unless they say otherwise."""

    heavy: Any
    team: Any
    mmas: Any
    narrow_mmas: Any
    long: Any  # from 0 to 1, as the product grows enough to reach the power limit
    boxes: Any
    outside_lines: Any
    stages: Any
    l2_lines: Any
    lines_off_16: Any
    lines_off_32: Any
    lines_off_64: Any
    first_mb: Any  # megabytes are for the whole launch
    read_mb: Any
    short_mb: Any
    cached_mb: Any
    reread_mb: Any
    write_mb: Any
    off_write_mb: Any
    loose: Any
    narrow: Any
    outputs: Any  # of a tile, in units of 64 x 64
    pingpong: Any
    sms: Any
    waves: Any
    k_steps: Any
    whole_blocks: Any  # busy, on average, in those waves
    split: Any
    split_steps: Any
    split_blocks: Any
    parts: Any
    claims: Any
    stream: Any


def microseconds(load: Load, rates: Rates) -> Any:
    drain = rates.drain + load.loose * (rates.loose_drain + load.narrow * rates.narrow_drain)
    tile = rates.tile + load.outputs * drain
    work = load.waves * load.k_steps * _step(load, rates, load.whole_blocks)
    work += load.split_steps * _step(load, rates, load.split_blocks) * (1 + load.stream * rates.skew)
    work += (load.waves + load.split - 1) * tile * (1 + load.pingpong * (rates.pingpong_drain - 1))
    work += load.first_mb * rates.first_read

    memory = load.read_mb * rates.read + load.short_mb * rates.short_read + load.cached_mb * rates.cached_read
    memory += load.reread_mb * rates.reread + load.off_write_mb * rates.off_write
    memory += load.write_mb * (rates.write + load.loose * rates.loose_write)

    partial_mb = load.split_blocks * load.outputs * (1 + load.stream) * (64 * 64 * 4 / 1e6)
    adding = rates.split + load.outputs * rates.partial + partial_mb * rates.all_partials
    adding += (
        load.claims * (rates.claim + load.parts * load.outputs * rates.part) + load.stream * rates.stream
    )

    start = rates.launch + load.heavy * rates.heavy_launch + load.team * rates.team_launch
    norm = rates.total_norm + rates.long_total_norm * load.long
    return start + _blend(norm, work, memory) + tile + load.split * adding


def _step(load: Load, rates: Rates, busy: Any) -> Any:
    tensor_cores = load.mmas * rates.mma + load.narrow_mmas * rates.narrow_mma
    lines = load.l2_lines + load.lines_off_16 * rates.off_16
    lines += load.lines_off_32 * rates.off_32 + load.lines_off_64 * rates.off_64
    l2 = lines * busy * rates.l2_line
    ring = (rates.latency + load.team * rates.team_latency + rates.queue * l2) / load.stages
    norm = rates.step_norm + rates.long_step_norm * load.long
    slowdown = 1 + rates.throttle * load.long * busy / load.sms
    copy_engine = load.boxes * rates.box + load.outside_lines * rates.outside_line
    return slowdown * _blend(norm, tensor_cores, ring, l2, copy_engine)


def _blend(norm: float, *times: Any) -> Any:
    return sum(time**norm for time in times) ** (1 / norm)


def load_of(config: Config, problem: Problem, partition: Partition, machine: Machine) -> Load:
    grid, (m, n, k), (down, across) = partition.grid, config.tile, config.cluster
    widths, depth = geometry.widths(n), k / 64
    # Rows past the edge cost tensor-core time, but no traffic.
    fetched = (
        depth * problem.m / (grid.tiles_m * config.blocks),
        depth * problem.n / (grid.tiles_n * config.blocks),
    )
    off = {16: 0.0, 32: 0.0, 64: 0.0, 128: 0.0}
    read = short = cached = 0.0
    for operand, lines in zip((problem.a, problem.b), fetched, strict=True):
        off[_pitch_alignment(operand)] += lines
        size = problem.bytes_of(operand) / 1e6
        if operand.slot >= problem.copy_slot and size < machine.l2_bytes / 2e6:
            cached += size
        else:
            read += size
            short += size / depth if operand.fast_axis else 0

    waves = cdiv(partition.whole_tiles, partition.blocks)
    side = (partition.blocks * grid.tile_m * grid.tile_n) ** 0.5
    wave_mb = (min(side, problem.m) + min(side, problem.n)) * problem.k * problem.a.dtype.itemsize / 1e6
    lost = max(0.0, 1 - machine.l2_bytes / 2e6 / (read + cached))
    write = problem.bytes_of(problem.out) / 1e6
    flops = 2 * problem.batches * problem.m * problem.n * problem.k
    split = bool(partition.units)
    parts = partition.units / partition.split_tiles if split else 1
    return Load(
        heavy=not geometry.is_light(config, problem),
        team=config.blocks > 1,
        mmas=m * n * k / 64**3,
        narrow_mmas=m / 64 * depth * sum(1 - width / 128 for width in widths if width < 128),
        long=flops / (flops + 4e10),
        boxes=depth * (geometry.sharers(config) + len(widths)),
        outside_lines=depth
        * (-problem.m % geometry.rows(config) / across + min(widths[0], -problem.n % n) / down),
        stages=config.stages,
        l2_lines=sum(fetched),
        lines_off_16=off[16],
        lines_off_32=off[32],
        lines_off_64=off[64],
        first_mb=sum(fetched) * 128e-6 * min(partition.blocks * config.blocks, machine.sms),
        read_mb=read,
        short_mb=short,
        cached_mb=cached,
        reread_mb=lost * max(0.0, grid.tiles / partition.blocks * wave_mb - read - cached),
        write_mb=write,
        off_write_mb=write * (_pitch_alignment(problem.out) < 128),
        loose=not problem.out.vectorised,
        narrow=geometry.chunk_cols(config, problem) < 64,
        outputs=m * n / 64**2,
        pingpong=config.schedule == "pingpong",
        sms=machine.sms,
        waves=waves,
        k_steps=grid.k_steps,
        whole_blocks=partition.whole_tiles * config.blocks / max(1, waves),
        split=split,
        split_steps=cdiv(partition.split_tiles * grid.k_steps, partition.units or 1)
        * cdiv(partition.units, partition.resident),
        split_blocks=partition.units * config.blocks,
        parts=parts,
        claims=parts > 2,
        stream=not partition.aligned,
    )


def _pitch_alignment(matrix: Matrix) -> int:
    pitch = max(matrix.strides) * matrix.dtype.itemsize
    return max(16, min(128, pitch & -pitch or 128))
