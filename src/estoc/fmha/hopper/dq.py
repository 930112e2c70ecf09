"""dq's float32 sums in global memory, which lie in the order of a consumer's registers.

Those that the first tickets add to are zero when the backward kernel starts. Its spare warps clear the rest
meanwhile. They draw tiles from a counter, so no block depends on one that has not started.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import compat
from estoc.fmha import schedule as schedules
from estoc.fmha import views
from estoc.fmha.hopper.layouts import ROWS
from estoc.fmha.portable.tiles import query_lines
from estoc.fmha.schedule import Schedule
from estoc.fmha.sequences import Sequence, Sequences


class QuerySums(NamedTuple):
    """[batch, head, tile, consumer, 64 * cols], and then how many tiles were drawn, and how many cleared."""

    base: Any
    tiles: Any  # of one head
    places: Any  # all tiles
    late: Any  # the first so many are not zero yet
    tile: Any  # queries
    # Of a consumer's sums. It has half the columns of 64 queries, or all 64 columns of half the queries.
    # With 32 queries those are transposed, since an MMA has 64 rows.
    cols: Any


@triton.jit
def place(dq: QuerySums, all: Sequences, sequence: Sequence, head: tl.tensor, block: tl.tensor) -> tl.tensor:
    """The number of a query tile among the sums."""
    if all.has_q_starts:
        block += schedules.first_tile(sequence.q_start, sequence.number, dq.tile)
    return (sequence.q_batch * all.heads + head) * dq.tiles + block


@triton.jit
def _sums_of(dq: QuerySums, place: tl.tensor, consumer: tl.tensor) -> tl.tensor:
    return dq.base + (place.to(tl.int64) * 2 + consumer) * (ROWS * dq.cols)


@gluon.jit
def add(dq: QuerySums, place: gl.tensor, part: gl.tensor, due: gl.tensor, consumer: gl.constexpr) -> None:
    """Only renames registers, so each thread adds 16 bytes and each warp 512 in a row."""
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    flat = part.reshape(4, 2, 8, dq.cols // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(ROWS * dq.cols)
    at = _sums_of(dq, place, consumer) + gl.arange(0, ROWS * dq.cols, layout)
    if due:
        gl.atomic_add(at, gl.convert_layout(flat, layout, assert_trivial=True), sem="relaxed")


@gluon.jit
def _counters(dq: QuerySums) -> gl.tensor:
    return _sums_of(dq, dq.places, 0).to(gl.pointer_type(gl.int32))


@gluon.jit
def clear(dq: QuerySums) -> None:
    if dq.late > 0:
        offsets = gl.arange(0, 256, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
        drawn, done = gl.atomic_add(_counters(dq), 1, sem="relaxed"), 0
        while drawn < dq.late:
            for start in range(0, 2 * ROWS * dq.cols, 256):
                gl.store(_sums_of(dq, drawn, 0) + start + offsets, 0.0)
            drawn, done = gl.atomic_add(_counters(dq), 1, sem="relaxed"), done + 1
        compat.barrier()
        gl.atomic_add(_counters(dq) + 1, done, sem="release")


@gluon.jit
def wait_until_clear(dq: QuerySums, place: gl.tensor) -> None:
    """For `place` and all after it."""
    if place < dq.late:
        while gl.atomic_add(_counters(dq) + 1, 0, sem="acquire") < dq.late:
            pass


@triton.jit
def attention_round_dq(
    dq: QuerySums, result: views.View, scale: tl.tensor, all: Sequences, schedule: Schedule
) -> None:
    """Each block puts one consumer's sums back in order, scales them and rounds them."""
    # The sums that were made last are still in the L2.
    work = schedules.start(schedule, all, schedule.tickets - 1 - tl.program_id(0))
    sequence, consumer = work.sequence, work.part
    by_rows: tl.constexpr = dq.tile > ROWS or dq.cols < ROWS
    row = work.first + (consumer * (dq.tile // 2) if by_rows else 0)
    if row < sequence.queries:
        # Rows outside every sequence borrow a neighbour's number, and with it its sums.
        seen = sequence.low <= sequence.high
        number = place(dq, all, sequence, work.head, work.first // dq.tile)
        flat = tl.load(_sums_of(dq, number, consumer) + tl.arange(0, ROWS * dq.cols), seen, 0.0)
        tile = flat.reshape(dq.cols // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(ROWS, dq.cols)
        if dq.cols < ROWS:
            tile = tile.permute(1, 0)
        dims = (0 if by_rows else consumer * dq.cols) + tl.arange(0, tile.shape[1])[None, :]
        at = query_lines(result, sequence, work.head, row + tl.arange(0, tile.shape[0])[:, None])
        views.store(result, at, dims, tile * scale)
