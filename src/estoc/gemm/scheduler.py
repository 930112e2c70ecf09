"""Which block computes which K steps of which tile. Serves every mainloop.

Tiles are numbered in an order that keeps a wave's operands in the L2. The first `whole_tiles` are dealt
out to the blocks in turn. The K steps of the others are laid end to end and cut into `units` equal runs,
one for each block. Data-parallel has no such tiles; in split-K every cut between tiles is also a cut
between runs; Stream-K is the general case.

In a grouped product the device counts the tiles. They are numbered group after group, each in bands.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.device.divide import Divisor, divide, divide_with_rest, divisor
from estoc.gemm import groups
from estoc.gemm.partition import Deferred, Partition
from estoc.runtime.launch import Int


class Order(NamedTuple):
    """Tiles are swept down the columns of one band of rows, then of the next."""

    batch_tiles: Divisor
    inner_batch: Divisor
    band_tiles: Divisor
    band_rows: Divisor
    last_band_rows: Divisor
    last_band: Any


class Found(NamedTuple):
    """In place of a `Divisor` that only the device knows."""

    value: Any


class Splitting(NamedTuple):
    """See `Deferred`."""

    most_parts: Any
    fewest_parts: Any
    streams: Any


class Schedule(NamedTuple):
    order: Order
    blocks: Divisor
    k_steps: Divisor
    units: Any
    split_steps: Any
    whole_tiles: Any
    busy_units: Any  # zero if nothing is split
    tile_m: Any
    tile_n: Any
    groups: Any = ()
    splitting: Any = ()  # of their last wave, if it may be split
    survey: Any = ()  # of the groups, once the device has made it


class Work(NamedTuple):
    batch: Any  # its two indices; for a group, also the window that ragged matrices are seen through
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
    if grid.cut and (axis := grid.cut.groups.axis) < 2:
        band = math.ceil(partition.blocks / side if axis else side)
        sweeps = (1, 1, band * (grid.tiles_m if axis else grid.tiles_n), band, 1)
    order = Order(*map(divisor, sweeps), Int(last_band))  # type: ignore[call-arg]
    counts = (partition.blocks, grid.k_steps, partition.units or 1, partition.split_tiles * grid.k_steps or 1)
    whole, busy = Int(partition.whole_tiles), Int(partition.units)
    sides = (Int(side, math.gcd(side, 16)) for side in (grid.tile_m, grid.tile_n))
    grouping = groups.argument(grid) if grid.cut else ()
    splitting: Any = ()
    if isinstance(partition, Deferred) and partition.units:
        splitting = Splitting(
            *map(Int, (partition.most_parts, partition.fewest_parts, int(partition.streams)))
        )
    return Schedule._make([order, *map(divisor, counts), whole, busy, *sides, grouping, splitting, ()])


@triton.jit
def surveyed(schedule: Schedule) -> Schedule:
    """A grouped schedule, ready for use. This reads global memory, and it and `work` need whole warps."""
    survey = groups.survey(schedule.groups)
    tiles = survey.strips * schedule.groups.strip_tiles.value
    last, units = tiles * 0, tiles * 0
    if len(schedule.splitting):
        _, last = divide_with_rest(tiles, schedule.blocks)
        units = tl.minimum(schedule.busy_units, last * schedule.splitting.most_parts)
        units -= tl.where(schedule.splitting.streams != 0, 0, units % tl.maximum(last, 1))
        splits = (units > last) & (units >= last * schedule.splitting.fewest_parts)
        last, units = tl.where(splits, last, 0), tl.where(splits, units, 0)
    return Schedule(
        schedule.order,
        schedule.blocks,
        schedule.k_steps,
        Found(tl.maximum(units, 1)),
        Found(last * schedule.k_steps.value),
        tiles - last,
        units,
        schedule.tile_m,
        schedule.tile_n,
        schedule.groups,
        schedule.splitting,
        survey,
    )


@triton.jit
def _over(dividend: tl.tensor, by: Divisor) -> tl.tensor:
    if len(by) == 1:  # it was found
        return (dividend.to(tl.uint32) // by.value.to(tl.uint32)).to(tl.int32)
    else:
        return divide(dividend, by)


@triton.jit
def _assignment(schedule: Schedule, block: tl.tensor) -> tl.tuple:
    """How many whole tiles this block has, and the run of split steps that follows them."""
    whole = divide(schedule.whole_tiles - block + schedule.blocks.value - 1, schedule.blocks)
    begin = _over(tl.minimum(block, schedule.busy_units) * schedule.split_steps.value, schedule.units)
    end = _over(tl.minimum(block + 1, schedule.busy_units) * schedule.split_steps.value, schedule.units)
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
    if len(schedule.groups):
        batch, row, col, more_steps = _place_in_group(schedule, tile)
        return Work(batch, row, col, k_begin, k_end + more_steps, tile, block)
    else:
        batch, row, col = _place(schedule.order, tile)
        return Work(batch, row * schedule.tile_m, col * schedule.tile_n, k_begin, k_end, tile, block)


@triton.jit
def moved(work: Work, row: tl.tensor, col: tl.tensor) -> Work:
    """The same work, with another corner."""
    return Work(work.batch, row, col, work.k_begin, work.k_end, work.tile, work.block)


@triton.jit
def _place(order: Order, tile: tl.tensor) -> tl.tuple:
    batch, tile = divide_with_rest(tile, order.batch_tiles)
    band, tile = divide_with_rest(tile, order.band_tiles)
    col, row = divide_with_rest(tile, order.band_rows)
    if band == order.last_band:
        col, row = divide_with_rest(tile, order.last_band_rows)
    return divide_with_rest(batch, order.inner_batch), band * order.band_rows.value + row, col


@triton.jit
def _place_in_group(schedule: Schedule, tile: tl.tensor) -> tl.tuple:
    """The batch, the corner, and the K steps that follow the first if the groups lie along K."""
    cut, order = schedule.groups, schedule.order
    group = groups.find(cut, schedule.survey, divide(tile, cut.strip_tiles))
    tile -= group.first_strip * cut.strip_tiles.value
    zero = tile * 0
    if len(cut.along[2]):
        _, row, col = _place(order, tile)
        steps = divide(tl.maximum(group.end - group.start - 1, 0), cut.height)
        return (
            (zero, group.index, group.start, group.end),
            row * schedule.tile_m,
            col * schedule.tile_n,
            steps,
        )
    else:
        band, rest = divide_with_rest(tile, order.band_tiles)
        above = band * order.band_rows.value
        height = tl.minimum(order.band_rows.value, group.strips - above)
        across = _over(rest, Found(height))
        along = group.start + (above + rest - across * height) * cut.height.value
        row, col = (
            (along, across * schedule.tile_n) if len(cut.along[0]) else (across * schedule.tile_m, along)
        )
        return (zero, group.index, zero, group.end), row, col, zero


@triton.jit
def is_split(schedule: Schedule, work: Work) -> tl.tensor:
    if len(schedule.groups) and not len(schedule.splitting):
        # Never. LLVM sees that and drops the fix-up; Gluon would crash on a branch that it knows is dead.
        return (work.tile & 1) > 1
    else:
        return work.k_end - work.k_begin < schedule.k_steps.value


@triton.jit
def share(schedule: Schedule, work: Work) -> Share:
    """For split work only."""
    _, begin, _ = _assignment(schedule, work.block)
    tile = work.tile - schedule.whole_tiles
    start, units = tile * schedule.k_steps.value, schedule.units.value
    first_unit = _over((start + 1) * units - 1, schedule.split_steps)
    last_unit = _over((start + schedule.k_steps.value) * units - 1, schedule.split_steps)
    straddles = first_unit * schedule.split_steps.value < start * units
    rank = last_unit - work.block
    return Share(tile, last_unit - first_unit + 1, rank, last_unit, straddles, begin >= start)
