"""Which block computes which K steps of which tile. Serves every mainloop.

Tiles are numbered in an order that keeps a wave's operands in the L2. The first `whole_tiles` are dealt
out to the blocks in turn. The K steps of the others are laid end to end and cut into `units` equal runs,
one for each block. Data-parallel has no such tiles; in split-K every cut between tiles is also a cut
between runs; Stream-K is the general case.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.gemm.partition import Partition
from estoc.runtime.launch import Int


class Schedule(NamedTuple):
    tile_m: Any
    tile_n: Any
    tiles_m: Any
    tiles_n: Any
    band: Any  # rows of tiles that are swept together
    inner_batch: Any
    k_steps: Any
    whole_tiles: Any
    split_steps: Any
    units: Any


class Work(NamedTuple):
    batch: Any
    row: Any
    col: Any
    k_begin: Any
    k_end: Any
    tile: Any


class Share(NamedTuple):
    """A block's place among those that sum one tile. Parts are ranked from the end of K to its start."""

    tile: Any  # among the split tiles
    parts: Any
    rank: Any
    last_unit: Any  # which holds rank 0
    straddles: Any  # whether the unit that holds the start of K began in an earlier tile
    final: Any  # whether this block has nothing left to do


def argument(partition: Partition) -> Schedule:
    grid = partition.grid
    # A square wave reads the fewest operand bytes.
    side = math.sqrt(partition.blocks * grid.tile_n / grid.tile_m)
    band = math.ceil(grid.tiles_m / max(1, round(grid.tiles_m / side)))
    sizes = (grid.tiles_m, grid.tiles_n, band, grid.batch[1], grid.k_steps, partition.whole_tiles)
    split = (partition.split_tiles * grid.k_steps, max(1, partition.units))
    return Schedule(grid.tile_m, grid.tile_n, *map(Int, sizes + split))


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Unsigned division is the shorter sequence."""
    return (a.to(tl.uint32) // b.to(tl.uint32)).to(tl.int32)


@triton.jit
def _assignment(schedule: Schedule) -> tl.tuple:
    """How many whole tiles this block has, and the run of split steps that follows them."""
    block, blocks = tl.program_id(0), tl.num_programs(0)
    whole = _divide(schedule.whole_tiles - block + blocks - 1, blocks)
    begin = _divide(tl.minimum(block, schedule.units) * schedule.split_steps, schedule.units)
    end = _divide(tl.minimum(block + 1, schedule.units) * schedule.split_steps, schedule.units)
    return whole, begin, end


@triton.jit
def count(schedule: Schedule) -> tl.tensor:
    """How many pieces of work this block has."""
    whole, begin, end = _assignment(schedule)
    touched = _divide(end + schedule.k_steps - 1, schedule.k_steps) - _divide(begin, schedule.k_steps)
    return whole + tl.where(end > begin, touched, 0)


@triton.jit
def work(schedule: Schedule, index: tl.tensor) -> Work:
    whole, begin, end = _assignment(schedule)
    # A run is taken from its last tile to its first. All blocks then start at K = 0 and finish at the end
    # of K together, so they meet each other's operands in the L2.
    split_tile = _divide(end + schedule.k_steps - 1, schedule.k_steps) - 1 - (index - whole)
    is_whole = index < whole
    offset = tl.where(is_whole, 0, split_tile) * schedule.k_steps
    k_begin = tl.where(is_whole, 0, tl.maximum(begin - offset, 0))
    k_end = tl.where(is_whole, schedule.k_steps, tl.minimum(end - offset, schedule.k_steps))
    tile = tl.where(is_whole, tl.program_id(0) + index * tl.num_programs(0), schedule.whole_tiles + split_tile)

    batch = _divide(tile, schedule.tiles_m * schedule.tiles_n)
    outer = _divide(batch, schedule.inner_batch)
    place = tile - batch * schedule.tiles_m * schedule.tiles_n
    top = _divide(place, schedule.band * schedule.tiles_n) * schedule.band
    height = tl.minimum(schedule.tiles_m - top, schedule.band)
    place -= top * schedule.tiles_n
    col = _divide(place, height)
    row = top + place - col * height
    inner = batch - outer * schedule.inner_batch
    return Work((outer, inner), row * schedule.tile_m, col * schedule.tile_n, k_begin, k_end, tile)


@triton.jit
def is_split(schedule: Schedule, work: Work) -> tl.tensor:
    return work.k_end - work.k_begin < schedule.k_steps


@triton.jit
def share(schedule: Schedule, work: Work) -> Share:
    """For split work only."""
    _, begin, _ = _assignment(schedule)
    tile = work.tile - schedule.whole_tiles
    start = tile * schedule.k_steps
    first_unit = _divide((start + 1) * schedule.units - 1, schedule.split_steps)
    last_unit = _divide((start + schedule.k_steps) * schedule.units - 1, schedule.split_steps)
    straddles = first_unit * schedule.split_steps < start * schedule.units
    rank = last_unit - tl.program_id(0)
    return Share(tile, last_unit - first_unit + 1, rank, last_unit, straddles, begin >= start)
