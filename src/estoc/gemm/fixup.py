"""Add up the parts of a split tile, in the launch that computed them. Serves every mainloop.

Each block stores its part and takes a ticket from the tile's counter. The last to arrive answers for the
tile, so nobody depends on a block that has not started. Parts are added in rank order, which is fixed
along K, whoever does the adding.

One block would be slow to read many parts. So a block with nothing else to do also claims some column
slices on arrival, and lingers for a bounded time. If the tile completes meanwhile, it finishes those
slices. If not, it withdraws the claim, and the last block takes them with the rest.

The counter holds the arrivals above the claimed slices' bits. Everyone takes back what they added, so it
ends at zero and is never cleared.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from estoc.device import ptx
from estoc.gemm import epilogue as epilogues
from estoc.gemm import scheduler, strided
from estoc.gemm.partition import Partition
from estoc.gemm.problem import Problem
from estoc.runtime.executor import COUNTERS
from estoc.runtime.launch import Int, Pointer

ARRIVAL = tl.constexpr(1 << 16)
_TINY = 64 * 32
POLLS = tl.constexpr(48)  # some tens of microseconds


class Fixup(NamedTuple):
    partials: Any
    counters: Any
    units: Any
    slots: Any  # for each role
    claim_from: Any  # the fewest parts at which blocks share the adding
    free_ranks: Any  # how many ranks may start the sum; the first two commute
    peek: Any  # whether a block is likely to find all other parts waiting
    rows: Any  # of the accumulator that one role holds
    cols: Any
    roles: Any  # that hold one tile between them
    slice_cols: Any
    depth: Any  # parts of a slice in flight at once


def argument(
    partition: Partition, problem: Problem, shape: tuple[int, int], deterministic: bool, registers: int
) -> Fixup:
    """Each role holds sums of `shape`, and each thread may keep `registers` loads in flight."""
    rows, cols = shape
    roles = partition.grid.tile_m * partition.grid.tile_n // (rows * cols)
    assert partition.split_tiles * roles <= COUNTERS
    never = 1 << 30
    numbers = (
        partition.units,
        partition.slots,
        (not _is_tiny(problem, shape) and partition.claim_from) or never,
        2 if deterministic else never,
        not partition.aligned,
    )
    slot = problem.workspace_slot
    workspace = (Pointer(slot, problem.sum_dtype), Pointer(slot + 1, torch.int32))
    sizes = (rows, cols, roles, *slicing(problem, shape, registers))
    return Fixup._make([*workspace, *(Int(int(n)) for n in numbers), *sizes])


def _is_tiny(problem: Problem, shape: tuple[int, int]) -> bool:
    """The last block adds up such a tile sooner than it could tell others to."""
    return shape[0] * shape[1] <= _TINY and problem.kind in ("weight_only", "narrow")


def slicing(problem: Problem, shape: tuple[int, int], registers: int) -> tuple[int, int]:
    """A slice's columns, and how many of its parts are in flight at once."""
    rows, cols = shape
    if _is_tiny(problem, shape):
        return cols, 4
    cols = min(cols, max(8, epilogues.least_cols(problem), triton.next_power_of_2(cols) // 8))
    return cols, max(2, min(32, registers * 128 // (rows * cols)))


@triton.jit
def _part(fixup: Fixup, share: scheduler.Share, role: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Where a part lies. A unit has one slot for the tile it begins in, and one for the tile it ends in."""
    second = share.straddles & (rank == share.parts - 1)
    slot = role * fixup.slots + share.last_unit - rank + tl.where(second, fixup.units, 0)
    return fixup.partials + slot * (fixup.rows * fixup.cols)


@triton.jit
def _offsets(fixup: Fixup, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """Parts are stored in strips of 8 columns, which makes a warp's accumulator fragments contiguous."""
    return rows * 8 + (cols // 8 * (fixup.rows * 8) + cols % 8)


@triton.jit
def arrive(
    fixup: Fixup,
    share: scheduler.Share,
    role: tl.tensor,
    chunks: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
) -> tl.tuple:
    """Hand in this block's part, given as equal column chunks with the indices of the first.

    Returns whether the caller is to finish the whole tile with `add_others`, and otherwise the bits of
    the slices that it is to finish with `finish_slices`.
    """
    counter = fixup.counters + share.tile * fixup.roles + role
    others = (share.parts - 1) * ARRIVAL
    every_slice: tl.constexpr = (1 << fixup.cols // fixup.slice_cols) - 1
    may_start = share.rank < fixup.free_ranks

    state = -1
    if (fixup.peek != 0) & share.final & may_start:
        state = tl.atomic_add(counter, 0, sem="acquire")
    claim = 0
    if state == others:  # everyone has come and gone, so this part need not leave its registers
        tl.atomic_add(counter, -others, sem="relaxed")
    else:
        part = _part(fixup, share, role, share.rank) + _offsets(fixup, rows, cols)
        for index in tl.static_range(len(chunks)):
            tl.store(part + index * cols.shape[1] * fixup.rows, chunks[index])
        if share.final & (share.parts >= fixup.claim_from):
            for bit in range(share.rank, fixup.cols // fixup.slice_cols, share.parts):
                claim += 1 << bit
        tl.debug_barrier()  # one thread's release must cover every thread's stores
        state = tl.atomic_add(counter, ARRIVAL + claim, sem="acq_rel")
        if state >= others:
            tl.atomic_add(counter, -(others + ARRIVAL + claim), sem="relaxed")
            claim = every_slice - (state - others)
        elif claim != 0:
            claim = _linger(counter, claim, share.parts)
    return (state == others) & may_start, claim


@triton.jit
def _complete(state: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """To one who has arrived, no arrivals means that the last block has taken them back."""
    return (state >= parts * ARRIVAL) | (state < ARRIVAL)


@triton.jit
def _linger(counter: tl.tensor, claim: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Wait a bounded time for the other parts, then give up the claim. Returns it if it still binds."""
    state = tl.atomic_add(counter, 0, sem="acquire")
    polls = 1
    # SMs get unequal shares of the bandwidth, and the more parts there are, the more a lone block must add.
    while (polls < POLLS + 4 * parts) & ~_complete(state, parts):
        state = tl.atomic_add(counter, 0, sem="acquire")
        polls += 1
    if _complete(state, parts):
        tl.atomic_add(counter, -claim, sem="relaxed")
    else:
        state = tl.atomic_add(counter, -claim, sem="acq_rel")
    return tl.where(_complete(state, parts), claim, 0)


@triton.jit
def add_others(
    fixup: Fixup,
    share: scheduler.Share,
    role: tl.tensor,
    chunks: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
) -> tl.tuple:
    """Add every other part to the one in registers."""
    for other in range(share.parts - 1):
        part = _part(fixup, share, role, other + (other >= share.rank)) + _offsets(fixup, rows, cols)
        sums: tl.tuple = ()
        for index in tl.static_range(len(chunks)):
            sums += (chunks[index] + tl.load(part + index * cols.shape[1] * fixup.rows),)
        chunks = sums
    return chunks


@triton.jit
def finish_slices(
    fixup: Fixup,
    share: scheduler.Share,
    role: tl.tensor,
    slices: tl.tensor,
    epilogue: epilogues.Epilogue,
    work: scheduler.Work,
    rows: tl.tensor,
    cols: tl.tensor,
) -> None:
    """Sum and store the slices whose bits are set. `rows` and `cols` index the first slice."""
    size: tl.constexpr = fixup.rows * fixup.cols
    # A thread has predicates for only a few spare loads, and would wait for those before issuing more. So
    # with many, spare ones give zero. That takes registers, which large tiles lack.
    many: tl.constexpr = fixup.depth > 8
    for index in range(fixup.cols // fixup.slice_cols):
        if (slices >> index) & 1:
            offsets = _offsets(fixup, rows + ptx.unknown_zero() if many else rows, cols)  # not hoisted
            offsets += index * fixup.slice_cols * fixup.rows
            # All parts but the last lie side by side.
            part, others = _part(fixup, share, role, 0) + offsets, share.parts - 1
            last = tl.load(_part(fixup, share, role, others) + offsets)
            total = tl.load(part)
            for first in range(1, others, fixup.depth):
                nearest = part - first * size
                loaded: tl.tuple = ()
                for step in tl.static_range(fixup.depth):
                    loaded += (tl.load(nearest - step * size, step < others - first, 0 if many else None),)
                for step in tl.static_range(fixup.depth):
                    total = tl.where(many or step < others - first, total + loaded[step], total)
            block = strided.Block(work.batch, work.row, work.col + index * fixup.slice_cols, rows, cols)
            epilogues.store(epilogue, block, total + last)
