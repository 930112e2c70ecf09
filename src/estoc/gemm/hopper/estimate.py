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

    launch: float = 1.6
    heavy_launch: float = 0.312  # extra, if the next kernel cannot move in until this one has left
    team_launch: float = 0.0701
    mma: float = 0.0626  # 64 x 64 x 64
    narrow_mma: float = 0.00961  # extra for pieces under 128 wide, which reread A
    throttle: float = 0.595  # the slowdown at the power limit, with all SMs busy
    box: float = 0.0101  # starting one copy
    latency: float = 0.687  # of a stage's load
    team_latency: float = 0.152
    queue: float = 1.25  # how many steps' lines wait ahead of a load
    l2_line: float = 9.08e-06  # 128 bytes out of the L2
    off_16: float = 1.11  # the extra cost of a line whose pitch is only a multiple of so many bytes
    off_32: float = 0.279
    off_64: float = 0.219
    outside_line: float = 0.00113  # one that TMA fills with zeros
    stub_line: float = 0.000415  # the part of a request that a narrow piece wastes
    stub_l2: float = 1.03  # and the share of that which the L2 feels
    first_read: float = 0.0637  # a megabyte of the first step, which nothing overlaps
    read: float = 0.314  # a megabyte from memory
    short_read: float = 0.044  # extra, if a step takes only 128 bytes of each line
    cached_read: float = 0.206  # a megabyte of a copy that was just written
    reread: float = 1.42  # a megabyte that a later wave needs again, after the L2 has lost it
    write: float = 0.191  # a megabyte of output
    off_write: float = 0.191  # extra, if its lines do not start on 128 bytes
    loose_write: float = 0.208  # extra, if threads store it
    tile: float = 0.0438
    drain: float = 0.179  # 64 x 64 outputs, through the epilogue
    loose_drain: float = 0.0852  # extra, if threads store them
    narrow_drain: float = 0.0504  # extra, if they also do so in short runs
    pingpong_drain: float = 0.503  # the share that ping-pong does not hide
    split: float = 1.28
    claim: float = 0.573
    partial: float = 0.274  # 64 x 64 sums, out of one block and into another
    all_partials: float = 0.0916  # a megabyte of them, over the whole GPU
    part: float = 0.0215  # reading one more part of a block's slices
    stream: float = 1.27  # the second piece of a Stream-K block
    skew: float = 0.0128  # the share by which Stream-K's steps are slower
    # Limits overlap imperfectly, and less so in short launches. Norms with these exponents stand for max().
    step_norm: float = 1.9
    long_step_norm: float = 4.81
    total_norm: float = 2.31
    long_total_norm: float = 3.14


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
    stub_lines: Any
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
    full_waves: Any  # of whole tiles, with every block busy
    k_steps: Any
    full_blocks: Any
    last_steps: Any  # in what follows them: a thinner wave, or the split tiles
    last_blocks: Any
    split: Any
    parts: Any
    claims: Any
    stream: Any


def microseconds(load: Load, rates: Rates) -> Any:
    drain = rates.drain + load.loose * (rates.loose_drain + load.narrow * rates.narrow_drain)
    tile = rates.tile + load.outputs * drain
    memory = load.read_mb * rates.read + load.short_mb * rates.short_read + load.cached_mb * rates.cached_read
    memory += load.reread_mb * rates.reread + load.off_write_mb * rates.off_write
    memory += load.write_mb * (rates.write + load.loose * rates.loose_write)

    # The full waves and the last one each meet their own limit, and share the memory's time by their work.
    between = tile * (1 + load.pingpong * (rates.pingpong_drain - 1))
    full = load.full_waves * (load.k_steps * _step(load, rates, load.full_blocks) + between)
    last = load.last_steps * _step(load, rates, load.last_blocks) * (1 + load.stream * rates.skew)
    last_work = load.last_steps * load.last_blocks
    share = last_work / (last_work + load.full_waves * load.k_steps * load.full_blocks)
    norm = rates.total_norm + rates.long_total_norm * load.long
    work = blend(norm, full, memory * (1 - share)) + blend(norm, last, memory * share)

    partial_mb = load.last_blocks * load.outputs * (1 + load.stream) * (64 * 64 * 4 / 1e6)
    adding = rates.split + load.outputs * rates.partial + partial_mb * rates.all_partials
    adding += load.claims * (rates.claim + load.parts * load.outputs * rates.part)
    adding += load.stream * rates.stream

    start = rates.launch + load.heavy * rates.heavy_launch + load.team * rates.team_launch
    return start + load.first_mb * rates.first_read + work + tile + load.split * adding


def _step(load: Load, rates: Rates, busy: Any) -> Any:
    tensor_cores = load.mmas * rates.mma + load.narrow_mmas * rates.narrow_mma
    lines = load.l2_lines + load.stub_lines * rates.stub_l2 + load.lines_off_16 * rates.off_16
    lines += load.lines_off_32 * rates.off_32 + load.lines_off_64 * rates.off_64
    l2 = lines * busy * rates.l2_line
    ring = (rates.latency + load.team * rates.team_latency + rates.queue * l2) / load.stages
    norm = rates.step_norm + rates.long_step_norm * load.long
    slowdown = 1 + rates.throttle * load.long * busy / load.sms
    copy_engine = (
        load.boxes * rates.box + load.outside_lines * rates.outside_line + load.stub_lines * rates.stub_line
    )
    return slowdown * blend(norm, tensor_cores, ring, l2, copy_engine)


def blend(norm: float, *times: Any) -> Any:
    return sum(time**norm for time in times) ** (1 / norm)


def load_of(config: Config, problem: Problem, partition: Partition, machine: Machine) -> Load:
    grid, (m, n, k), (down, across) = partition.grid, config.tile, config.cluster
    # In lines of 128 bytes. The tensor cores take as long over one of b's, whatever its type.
    widths, a_depth, depth = geometry.widths(n), problem.a.line_bytes(k) / 128, problem.b.line_bytes(k) / 128
    # Rows past the edge cost tensor-core time, but no traffic.
    fetched = (
        a_depth * problem.m / (grid.tiles_m * config.blocks),
        depth * problem.n / (grid.tiles_n * config.blocks),
    )
    off = {16: 0.0, 32: 0.0, 64: 0.0, 128: 0.0}
    read = short = cached = 0.0
    for operand, lines, run in zip((problem.a, problem.b), fetched, (m, n), strict=True):
        off[_pitch_alignment(operand)] += lines
        size = problem.bytes_of(operand) / 1e6
        if operand.slot >= problem.copy_slot and size < machine.l2_bytes / 2e6:
            cached += size
        else:
            read += size
            short += size * 64 / max(64, operand.line_bytes(k if operand.fast_axis else run) / 2)

    side = (partition.blocks * grid.tile_m * grid.tile_n) ** 0.5
    wave_mb = (min(side, problem.m) * a_depth + min(side, problem.n) * depth) * problem.k / k * 128e-6
    lost = max(0.0, 1 - machine.l2_bytes / 2e6 / (read + cached))
    write = problem.bytes_of(problem.out) / 1e6
    flops = problem.batches * problem.m * problem.n * problem.b.line_bytes(problem.k)
    split = bool(partition.units)
    parts = partition.units / partition.split_tiles if split else 1
    full_waves = cdiv(partition.whole_tiles, partition.resident) - (not split)
    last_steps, last_blocks = grid.k_steps, partition.whole_tiles - full_waves * partition.resident
    if split:
        last_steps = cdiv(partition.split_tiles * grid.k_steps, partition.units)
        last_steps *= cdiv(partition.units, partition.resident)
        last_blocks = min(partition.units, partition.resident)
    # Along the fast axis, a piece under 64 wide still takes a request for each of its short lines.
    stubs = 0 if problem.b.fast_axis else sum(64 - width for width in widths if width < 64)
    return Load(
        heavy=not geometry.is_light(config, problem),
        team=config.blocks > 1,
        mmas=m * n * depth / 64**2,
        narrow_mmas=m / 64 * depth * sum(1 - width / 128 for width in widths if width < 128),
        long=flops / (flops + 4e10),
        boxes=depth * (geometry.sharers(config) + len(widths)),
        outside_lines=depth
        * (-problem.m % geometry.rows(config) / across + min(widths[0], -problem.n % n) / down),
        stub_lines=depth * stubs / down,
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
        full_waves=full_waves,
        k_steps=grid.k_steps,
        full_blocks=partition.resident * config.blocks,
        last_steps=last_steps,
        last_blocks=last_blocks * config.blocks,
        split=split,
        parts=parts,
        claims=parts > 2,
        stream=not partition.aligned,
    )


def _pitch_alignment(matrix: Matrix) -> int:
    pitch = max(matrix.strides) * matrix.dtype.itemsize
    return max(16, min(128, pitch & -pitch or 128))
