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

from estoc.device.divide import Divisor, divide, divide_with_rest, divisor
from estoc.gemm.partition import Partition
from estoc.runtime.launch import Int


class Order(NamedTuple):
    """Tiles are swept down the columns of one band of rows, then of the next."""

    batch_tiles: Divisor
    inner_batch: Divisor
    band_tiles: Divisor
    band_rows: Divisor
    last_band_rows: Divisor
    last_band: Any


class Schedule(NamedTuple):
    order: Order
    blocks: Divisor
    k_steps: Divisor
    units: Divisor
    split_steps: Divisor
    whole_tiles: Any
    busy_units: Any  # zero if nothing is split
    tile_m: Any
    tile_n: Any


class Work(NamedTuple):
    batch: Any
    row: Any
    col: Any
    k_begin: Any
    k_end: Any
    tile: Any
    block: Any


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
    last_band, last_rows = divmod(grid.tiles_m - 1, band)
    sweeps = (grid.tiles_m * grid.tiles_n, grid.batch[1], band * grid.tiles_n, band, last_rows + 1)
    order = Order(*map(divisor, sweeps), Int(last_band))  # type: ignore[call-arg]
    counts = (partition.blocks, grid.k_steps, partition.units or 1, partition.split_tiles * grid.k_steps or 1)
    whole, busy = Int(partition.whole_tiles), Int(partition.units)
    sides = (Int(side, math.gcd(side, 16)) for side in (grid.tile_m, grid.tile_n))
    return Schedule(order, *map(divisor, counts), whole, busy, *sides)  # type: ignore[call-arg]


@triton.jit
def _assignment(schedule: Schedule, block: tl.tensor) -> tl.tuple:
    """How many whole tiles this block has, and the run of split steps that follows them."""
    whole = divide(schedule.whole_tiles - block + schedule.blocks.value - 1, schedule.blocks)
    begin = divide(tl.minimum(block, schedule.busy_units) * schedule.split_steps.value, schedule.units)
    end = divide(tl.minimum(block + 1, schedule.busy_units) * schedule.split_steps.value, schedule.units)
    return whole, begin, end


@triton.jit
def count(schedule: Schedule, block: tl.tensor) -> tl.tensor:
    """How many pieces of work a block has: the running one, or one whose place it has taken."""
    whole, begin, end = _assignment(schedule, block)
    # An empty run lies on the border of a tile, so it touches none.
    return (
        whole + divide(end + schedule.k_steps.value - 1, schedule.k_steps) - divide(begin, schedule.k_steps)
    )


@triton.jit
def work(schedule: Schedule, block: tl.tensor, index: tl.tensor) -> Work:
    whole, begin, end = _assignment(schedule, block)
    k_steps = schedule.k_steps.value
    # A run is taken from its last tile to its first. All blocks then start at K = 0 and finish at the end
    # of K together, so they meet each other's operands in the L2.
    split_tile = divide(end + k_steps - 1, schedule.k_steps) - 1 - (index - whole)
    is_whole = index < whole
    offset = tl.where(is_whole, 0, split_tile) * k_steps
    k_begin = tl.where(is_whole, 0, tl.maximum(begin - offset, 0))
    k_end = tl.where(is_whole, k_steps, tl.minimum(end - offset, k_steps))
    tile = tl.where(is_whole, block + index * schedule.blocks.value, schedule.whole_tiles + split_tile)
    batch, row, col = _place(schedule.order, tile)
    return Work(batch, row * schedule.tile_m, col * schedule.tile_n, k_begin, k_end, tile, block)


@triton.jit
def _place(order: Order, tile: tl.tensor) -> tl.tuple:
    batch, tile = divide_with_rest(tile, order.batch_tiles)
    band, tile = divide_with_rest(tile, order.band_tiles)
    col, row = divide_with_rest(tile, order.band_rows)
    if band == order.last_band:
        col, row = divide_with_rest(tile, order.last_band_rows)
    return divide_with_rest(batch, order.inner_batch), band * order.band_rows.value + row, col


@triton.jit
def is_split(schedule: Schedule, work: Work) -> tl.tensor:
    return work.k_end - work.k_begin < schedule.k_steps.value


@triton.jit
def share(schedule: Schedule, work: Work) -> Share:
    """For split work only."""
    _, begin, _ = _assignment(schedule, work.block)
    tile = work.tile - schedule.whole_tiles
    start, units = tile * schedule.k_steps.value, schedule.units.value
    first_unit = divide((start + 1) * units - 1, schedule.split_steps)
    last_unit = divide((start + schedule.k_steps.value) * units - 1, schedule.split_steps)
    straddles = first_unit * schedule.split_steps.value < start * units
    rank = last_unit - work.block
    return Share(tile, last_unit - first_unit + 1, rank, last_unit, straddles, begin >= start)
