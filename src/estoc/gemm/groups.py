"""Find a grouped product's tiles from its offsets, which only the device sees. Serves the scheduler.

Groups are cut into strips, each one tile tall, or else one strip if they lie along K. Every warp surveys the
offsets once: a lane takes a run of groups, and a scan tells it the row and the strip at which they begin.
To find a strip, the warp picks the lane, and walks along its run.

A group ends at the greatest offset so far, clamped to the rows. So any offsets at all give disjoint groups.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.device import lanes
from estoc.device.divide import Divisor, divide, divisor
from estoc.gemm import strided
from estoc.gemm.partition import Grid, cdiv
from estoc.runtime.launch import Int, Pointer


class Groups(NamedTuple):
    offsets: Any
    count: Any
    run: Any  # groups for each lane
    rows: Any
    along: Any  # M, N and K, of which only the axis that they share is not empty
    height: Divisor  # of a tile along that axis
    strip_tiles: Divisor


class Survey(NamedTuple):
    row: Any  # at which this lane's groups begin
    strip: Any
    used_rows: Any
    strips: Any


class Group(NamedTuple):
    index: Any
    start: Any
    end: Any
    first_strip: Any
    strips: Any


def argument(grid: Grid) -> Groups:
    assert grid.cut
    groups, count, rows, height = grid.cut
    tiles = (grid.tiles_n, grid.tiles_m, grid.tiles_m * grid.tiles_n)[groups.axis]
    numbers = map(Int, (count, cdiv(count, lanes.COUNT.value), rows))
    # A tuple's length stays a constant when the schedule is returned from the survey. A number would not.
    along = tuple((Int(axis),) * (axis == groups.axis) for axis in range(3))
    offsets = Pointer(groups.slot, groups.dtype, aligned=False)
    return Groups._make([offsets, *numbers, along, divisor(height), divisor(tiles)])


@triton.jit
def _end(groups: Groups, index: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Groups past the last are empty."""
    offset = tl.load(groups.offsets + tl.minimum(index, groups.count - 1))
    return tl.maximum(tl.minimum(offset, groups.rows), start).to(tl.int32)


@triton.jit
def _strips(groups: Groups, index: tl.tensor, rows: tl.tensor) -> tl.tensor:
    if len(groups.along[2]):
        return (index < groups.count).to(tl.int32)  # an empty sum is written too
    else:
        return divide(rows + groups.height.value - 1, groups.height)


@triton.jit
def survey(groups: Groups) -> Survey:
    first = lanes.index() * groups.run
    last_row = first * 0
    for step in range(groups.run):
        last_row = _end(groups, first + step, last_row)
    for bit in tl.static_range(5):
        last_row = tl.maximum(last_row, lanes.from_below(last_row, 1 << bit))
    row = lanes.from_below(last_row, 1)
    start, own = row, first * 0
    for step in range(groups.run):
        end = _end(groups, first + step, start)
        own += _strips(groups, first + step, end - start)
        start = end
    total = own
    for bit in tl.static_range(5):
        total += lanes.from_below(total, 1 << bit)
    return Survey(row, total - own, lanes.greatest(last_row), lanes.greatest(total))


@triton.jit
def find(groups: Groups, survey: Survey, strip: tl.tensor) -> Group:
    """The group that holds `strip`, which must be one of the survey's."""
    begun = survey.strip <= strip  # the last such lane has it, and all three numbers rise with the lane
    index = lanes.greatest(tl.where(begun, lanes.index() * groups.run, 0))
    start = lanes.greatest(tl.where(begun, survey.row, 0))
    first = lanes.greatest(tl.where(begun, survey.strip, 0))
    end = _end(groups, index, start)
    strips = _strips(groups, index, end - start)
    while first + strips <= strip:
        index, start, first = index + 1, end, first + strips
        end = _end(groups, index, start)
        strips = _strips(groups, index, end - start)
    return Group(index, start, end, first, strips)


@triton.jit
def clear_spare_rows(survey: Survey, out: strided.Strided, lines: tl.tensor, across: tl.tensor) -> None:
    """Write zeros after the last group. Each block passes a column and a row of indices."""
    if out.ragged >= 0:
        rows, width = (out.cols, out.rows) if out.ragged else (out.rows, out.cols)
        pitch = out.col_stride if out.ragged else out.row_stride
        first = survey.used_rows + tl.program_id(0) * lines.shape[0]
        for top in range(first, rows, tl.num_programs(0) * lines.shape[0]):
            starts = out.base + (top + lines).to(tl.int64) * pitch
            for left in range(0, width, across.shape[1]):
                tl.store(starts + left + across, 0, (lines < rows - top) & (across < width - left))
